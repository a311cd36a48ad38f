// PTX's types, and how their values lie in the low bits of a register.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <string_view>

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

inline u64 low_bits(u64 value, int count) { return count >= 64 ? value : value & ((u64{1} << count) - 1); }
inline i64 sign_extended(u64 value, int count) { return i64(value << (64 - count)) >> (64 - count); }

struct Type {
  std::string_view name;
  int bits;
  int exponent_bits = 0;  // zero for an integer
  int packed = 1;         // values in one register, as in bf16x2

  bool is_float() const { return exponent_bits > 0; }
  bool is_signed() const { return name[0] == 's'; }
  int bytes() const { return bits * packed / 8; }
  int mantissa_bits() const { return bits - 1 - exponent_bits; }
  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  u64 sign_bit() const { return u64{1} << (bits - 1); }
  u64 nan() const { return sign_bit() - 1; }

  // Extends an integer of this type to 64 bits.
  u64 extended(u64 raw) const { return is_signed() ? sign_extended(raw, bits) : low_bits(raw, bits); }
  bool less(u64 a, u64 b) const { return is_signed() ? i64(a) < i64(b) : a < b; }

  // The code of the largest finite value. E2M1 has no special values, and E4M3 has only NaN.
  u64 largest() const {
    if (bits == 4) return nan();
    return exponent_bits == 4 ? nan() - 1 : nan() - (u64{1} << mantissa_bits());
  }

  double decode(u64 raw) const {
    if (bits == 32) return std::bit_cast<float>(u32(raw));
    if (bits == 64) return std::bit_cast<double>(raw);
    if (exponent_bits == 8) return std::bit_cast<float>(u32(raw) << 16);
    u64 code = raw & nan();
    int exponent = code >> mantissa_bits();
    double significand = low_bits(code, mantissa_bits()) + (exponent ? 1 << mantissa_bits() : 0);
    double size = significand * power_of_two(std::max(exponent, 1) - bias() - mantissa_bits());
    if (code > largest()) size = low_bits(code, mantissa_bits()) ? NAN : INFINITY;
    return raw & sign_bit() ? -size : size;
  }

  // `round` takes a multiple of the last place to a whole one.
  u64 encode(double value, bool saturates = false, double (*round)(double) = nullptr) const {
    if (std::isnan(value)) return nan();
    if (bits == 64) return std::bit_cast<u64>(value);
    if (bits == 32 && !round) return std::bit_cast<u32>(float(value));
    u64 code = largest() + 1;
    if (!std::isinf(value)) {
      int exponent = value ? std::max(std::ilogb(value), 1 - bias()) : 1 - bias();
      double places = value * power_of_two(mantissa_bits() - exponent);
      u64 significand = std::abs(round ? round(places) : std::rint(places));
      code = (u64(exponent + bias() - 1) << mantissa_bits()) + significand;
    }
    return std::min(code, largest() + !saturates) | (std::signbit(value) ? sign_bit() : 0);
  }

  static double power_of_two(int exponent) { return std::bit_cast<double>(u64(1023 + exponent) << 52); }
};

constexpr Type F32{"f32", 32, 8}, E4M3{"e4m3", 8, 4};

constexpr Type TYPES[] = {
    {"pred", 1},
    {"b8", 8}, {"b16", 16}, {"b32", 32}, {"b64", 64},
    {"u8", 8}, {"u16", 16}, {"u32", 32}, {"u64", 64}, {"u16x2", 16, 0, 2},
    {"s8", 8}, {"s16", 16}, {"s32", 32}, {"s64", 64}, {"s16x2", 16, 0, 2},
    {"f64", 64, 11}, F32, {"bf16", 16, 8}, {"f16", 16, 5}, E4M3, {"e5m2", 8, 5}, {"e2m1", 4, 2},
    {"f32x2", 32, 8, 2}, {"bf16x2", 16, 8, 2}, {"f16x2", 16, 5, 2}, {"e4m3x2", 8, 4, 2},
    {"e5m2x2", 8, 5, 2}, {"e2m1x2", 4, 2, 2},
};
