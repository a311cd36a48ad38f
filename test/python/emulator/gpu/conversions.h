// cvt, between any two of the types.
#pragma once

#include "instruction.h"

using Rounding = double (*)(double);

inline Rounding take_rounding(Instruction& it, const std::string& suffix) {
  const std::pair<std::string, Rounding> modes[] = {
      {"rn", std::rint}, {"rz", std::trunc}, {"rm", std::floor}, {"rp", std::ceil}};
  for (auto& [name, round] : modes)
    if (it.take(name + suffix)) return round;
  return nullptr;
}

// It saturates, and NaN becomes zero.
inline u64 as_integer(Type type, double whole) {
  double end = Type::power_of_two(type.bits - type.is_signed());
  if (std::isnan(whole)) return 0;
  if (whole >= end) return low_bits(-1, type.bits - type.is_signed());
  return type.is_signed() ? u64(i64(std::max(whole, -end))) : u64(std::max(whole, 0.0));
}

INSTRUCTION(cvt) {
  Type to = it.types.at(0), from = it.types.at(1);
  if (!to.is_float() && !from.is_float())
    return lanewise(it, [=](u64 a, u64, u64, u64) { return to.extended(from.extended(a)); });

  Rounding to_whole = take_rounding(it, "i"), to_last_place = take_rounding(it, "");
  bool saturates = it.take("satfinite"), is_fraction = it.take("sat");
  double smallest = it.take("ftz") ? Type::power_of_two(-126) : 0;
  auto convert = [=](u64 raw) {
    u64 integer = from.extended(raw);
    double value = from.is_float() ? from.decode(raw) : from.is_signed() ? double(i64(integer)) : double(integer);
    if (std::abs(value) < smallest) value = std::copysign(0.0, value);
    if (to_whole) value = to_whole(value);
    if (is_fraction) value = std::fmin(std::fmax(value, 0), 1);
    return to.is_float() ? to.encode(value, saturates, to_last_place) : as_integer(to, value);
  };
  // A pair comes from another pair, or else from two operands, the upper half first.
  return lanewise(it, [=](u64 a, u64 b, u64, u64) {
    if (to.packed == 1) return convert(a);
    return from.packed == 2 ? convert(a >> from.bits) << to.bits | convert(a) : convert(a) << to.bits | convert(b);
  });
}
