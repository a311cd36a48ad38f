// Asynchronous copies to shared memory: cp.async, and TMA.
//
// A copy poisons its target when it starts, and delivers as late as it may. So a kernel gets NaN if it reads a stage
// before its wait, or refills one that is still being read.
#pragma once

#include "instruction.h"

// What the stand-in driver writes into a CUtensorMap. The widths and the pitch are in bytes.
struct TensorMap {
  i64 address, element_size, rows, width, pitch, box_rows, box_width, swizzle_width;
};

// Shared memory is swizzled in units of 16 bytes, by the address's bits from the seventh on.
inline u32 swizzled(u32 address, u32 width) { return address ^ (address >> 3 & (width - 16)); }

inline void start_copy(Block& sender, Block& block, TensorMap map, i64 left, i64 top, u32 target, u32 signal) {
  int size = map.box_rows * map.box_width;
  require(left % 16 == 0, "the box does not start at a multiple of 16 bytes");
  std::memset(block.shared(target, size, 128), POISON, size);
  block.bulk_copies.push_back([=, &sender, &block] {
    require(sender.live_threads, "a block has ended while TMA still copies for it");
    for (int offset = 0; offset < size; offset += 16) {
      i64 row = top + offset / map.box_width, column = left + offset % map.box_width;
      u8* unit = block.shared(swizzled(target + offset, map.swizzle_width), 16, 16);
      std::memset(unit, 0, 16);
      if (row >= 0 && row < map.rows && column >= 0 && column < map.width)
        sender.read_global(unit, map.address + row * map.pitch + column, std::min<i64>(16, map.width - column));
    }
    block.mbarrier(signal).bytes -= size;
    block.mbarrier(signal).advance_if_complete();
  });
}

// A multicast goes to the same addresses in each block of the cluster whose bit is set.
inline Action copy_box(Instruction& it) {
  require(it.take("tensor") && it.take("2d") && it.take("mbarrier::complete_tx::bytes"), "it is no 2D load");
  it.take_any({"shared::cluster", "shared::cta", "global"});
  int ranks = it.take("multicast::cluster") ? it[3] : -1;
  return [=, place = it.operands.at(0), source = it.operands.at(1), barrier = it.operands.at(2)](Warp& warp) {
    warp.each_lane([&](int lane) {
      TensorMap map = *reinterpret_cast<TensorMap*>(warp[source[0]][lane]);
      i64 left = int(warp[source[1]][lane]) * map.element_size, top = int(warp[source[2]][lane]);
      u32 target = address_in(warp, place, lane), signal = address_in(warp, barrier, lane);
      if (ranks < 0) return start_copy(warp.block, warp.block, map, left, top, target, signal);
      for (u32 bits = low_bits(warp[ranks][lane], 16); bits; bits &= bits - 1)
        start_copy(warp.block, warp.block.neighbour(std::countr_zero(bits)), map, left, top, target, signal);
    });
  };
}

// Each lane copies 4, 8 or 16 bytes, of which those past the fourth operand are zeros.
inline Action copy_by_lanes(Instruction& it) {
  it.take_any({"ca", "cg", "shared", "shared::cta", "global", "L2::128B", "L2::256B"});
  int size = it[2], kept = it[it.operands.size() > 3 ? 3 : 2];
  return [=, to = it.operands.at(0), from = it.operands.at(1)](Warp& warp) {
    warp.each_lane([&](int lane) {
      u32 bytes = warp[size][lane], read = warp[kept][lane];
      u8* target = warp.block.shared(address_in(warp, to, lane), bytes, bytes);
      u64 source = address_in(warp, from, lane);
      require(read <= bytes && (read == 0 || source % bytes == 0), "the source is misaligned or too long");
      std::array<u8, 16> values{};
      warp.block.read_global(values.data(), source, read);
      std::memset(target, POISON, bytes);
      warp.copies.add([=] { std::memcpy(target, values.data(), bytes); });
    });
  };
}

// It has no effect but on speed. All the same, the range must be whole units of 16 bytes.
inline Action prefetch_range(Instruction& it) {
  it.take_any({"L2", "global"});
  return [from = it.operands.at(0), size = it[1]](Warp& warp) {
    warp.each_lane([&](int lane) {
      u64 source = address_in(warp, from, lane);
      require(source % 16 == 0 && u32(warp[size][lane]) % 16 == 0, "the range is not in whole units");
    });
  };
}

INSTRUCTION(cp) {
  it.take("async");
  if (it.take("bulk")) return it.take("prefetch") ? prefetch_range(it) : copy_box(it);
  if (it.take("commit_group")) return [](Warp& warp) { warp.copies.commit(); };
  if (it.take("wait_group")) return [left = it[0]](Warp& warp) { warp.copies.finish_all_but(warp.uniform(left)); };
  if (it.take("wait_all")) return [](Warp& warp) { warp.copies.commit(), warp.copies.finish_all_but(0); };
  return copy_by_lanes(it);
}
