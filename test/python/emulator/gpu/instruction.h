// An instruction is decoded once, into an action that any warp can take.
#pragma once

#include <set>

#include "state.h"

using Action = std::function<void(Warp&)>;

// Every operand is a list of registers: constants and labels have registers of their own, and an address is a base and
// an offset.
using Operand = std::vector<int>;

inline u64 address_in(Warp& warp, const Operand& operand, int lane) {
  return warp[operand[0]][lane] + warp[operand[1]][lane];
}

// A decoder takes the modifiers that it understands. If any is left the kernel is refused, so none is ignored unawares.
struct Instruction {
  std::string name;
  std::vector<Type> types;
  std::set<std::string> modifiers;
  std::vector<Operand> operands;

  Type type() const { return types.at(0); }
  int operator[](size_t index) const { return operands.at(index).at(0); }
  bool take(const std::string& modifier) { return modifiers.erase(modifier); }

  // Returns whether it had any of them.
  bool take_any(std::initializer_list<const char*> wanted) {
    int count = 0;
    for (auto modifier : wanted) count += take(modifier);
    return count;
  }

  // Returns the one that starts so, or an empty string.
  std::string take_starting(const std::string& start) {
    auto found = modifiers.lower_bound(start);
    return found != modifiers.end() && found->starts_with(start) ? modifiers.extract(found).value() : "";
  }
};

using Decoder = Action (*)(Instruction&);
inline std::map<std::string, Decoder> decoders;

// Defines the decoder of the instruction `name`, as a function of `it`.
#define INSTRUCTION(name)                                         \
  Action decode_##name(Instruction& it);                          \
  const Decoder known_##name = decoders[#name] = decode_##name;   \
  Action decode_##name([[maybe_unused]] Instruction& it)

inline Action nothing() {
  return [](Warp&) {};
}

// Sets the first operand of each lane to a function of the next four, of which those that are absent are arbitrary.
Action lanewise(const Instruction& it, auto function) {
  std::array<int, 5> numbers{};
  for (size_t index = 0; index < it.operands.size(); index++) numbers.at(index) = it[index];
  return [=](Warp& warp) {
    Register &d = warp[numbers[0]], &a = warp[numbers[1]], &b = warp[numbers[2]], &c = warp[numbers[3]];
    Register& e = warp[numbers[4]];
    warp.each_lane([&](int lane) { d[lane] = function(a[lane], b[lane], c[lane], e[lane]); });
  };
}

// Likewise for a function of three operands, on each value of a packed type in turn.
Action valuewise(const Instruction& it, auto function) {
  Type type = it.type();
  return lanewise(it, [=](u64 a, u64 b, u64 c, u64) {
    u64 result = 0;
    for (int shift = 0; shift < type.bits * type.packed; shift += type.bits)
      result |= low_bits(function(a >> shift, b >> shift, c >> shift), type.bits) << shift;
    return result;
  });
}
