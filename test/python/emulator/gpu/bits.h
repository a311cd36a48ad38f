// Moves, logic, shifts and bit fields.
#pragma once

#include "instruction.h"

#define ON_BITS(expression) \
  lanewise(it, [type = it.type()](u64 a, u64 b, u64 c, u64 d) -> u64 { return expression; })

// Either side may be a list of narrower registers, lowest first.
INSTRUCTION(mov) {
  Operand targets = it.operands.at(0), sources = it.operands.at(1);
  if (targets.size() == sources.size()) return ON_BITS(a);
  int target_bits = it.type().bits / targets.size(), source_bits = it.type().bits / sources.size();
  return [=](Warp& warp) {
    warp.each_lane([&](int lane) {
      u64 whole = 0;
      for (size_t part = 0; part < sources.size(); part++)
        whole |= low_bits(warp[sources[part]][lane], source_bits) << part * source_bits;
      for (size_t part = 0; part < targets.size(); part++) warp[targets[part]][lane] = whole >> part * target_bits;
    });
  };
}

// These names are C++'s own.
const Decoder known_logic[] = {
    decoders["and"] = [](Instruction& it) { return ON_BITS(a & b); },
    decoders["or"] = [](Instruction& it) { return ON_BITS(a | b); },
    decoders["xor"] = [](Instruction& it) { return ON_BITS(a ^ b); },
    decoders["not"] = [](Instruction& it) { return ON_BITS(~a); },
};

inline u64 looked_up(u64 a, u64 b, u64 c, u64 table) {
  u64 result = 0;
  for (int row = 0; row < 8; row++)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

inline u64 joined(u32 low, u32 high) { return u64{high} << 32 | low; }

// Each nibble of the selector picks one of eight bytes. Its top bit asks for copies of that byte's sign instead.
inline u64 permuted(u64 bytes, u64 selector) {
  u64 result = 0;
  for (int place = 0; place < 4; place++, selector >>= 4) {
    u64 byte = bytes >> 8 * (selector & 7) & 255;
    result |= (selector & 8 ? 255 * (byte >> 7) : byte) << 8 * place;
  }
  return result;
}

inline u64 shifted_right(Type type, u64 value, u32 amount) {
  if (type.is_signed()) return i64(type.extended(value)) >> std::min(amount, 63u);
  return amount < 64 ? type.extended(value) >> amount : 0;
}

inline u64 field_of(Type type, u64 value, u8 start, u8 length) {
  u64 field = low_bits(shifted_right(type, value, start), length);
  return type.is_signed() && length > 0 && length < 64 ? sign_extended(field, length) : field;
}

inline u64 with_field(u64 value, u64 field, u8 start, u8 length) {
  return start < 64 ? (value & ~(low_bits(-1, length) << start)) | low_bits(field, length) << start : value;
}

INSTRUCTION(lop3) { return ON_BITS(looked_up(a, b, c, d)); }
INSTRUCTION(prmt) { return ON_BITS(permuted(joined(a, b), c)); }
INSTRUCTION(shl) { return ON_BITS(u32(b) < 64 ? a << u32(b) : 0); }
INSTRUCTION(shr) { return ON_BITS(shifted_right(type, a, b)); }
INSTRUCTION(bfe) { return ON_BITS(field_of(type, a, b, c)); }
INSTRUCTION(bfi) { return ON_BITS(with_field(b, a, c, d)); }
INSTRUCTION(popc) { return ON_BITS(std::popcount(type.extended(a))); }
INSTRUCTION(clz) { return ON_BITS(type.bits - std::bit_width(type.extended(a))); }

INSTRUCTION(shf) {
  bool goes_left = it.take("l"), wraps = it.take("wrap");
  it.take_any({"r", "clamp"});
  return lanewise(it, [=](u64 low, u64 high, u32 amount, u64) {
    amount = wraps ? amount % 32 : std::min(amount, 32u);
    return goes_left ? joined(low, high) << amount >> 32 : joined(low, high) >> amount;
  });
}
