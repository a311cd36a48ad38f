// All that makes a warp wait. A warp that must wait stalls, and the scheduler has it try again.
#pragma once

#include "instruction.h"

// It can be passed only once.
inline Action cluster_barrier(Instruction& it) {
  it.take("relaxed");
  if (it.take("arrive")) return [](Warp& warp) { warp.block.threads_at_cluster_barrier += LANES; };
  it.take("wait");
  return [](Warp& warp) {
    for (Block& block : warp.block.cluster) warp.stalled |= block.threads_at_cluster_barrier < block.live_threads;
  };
}

INSTRUCTION(barrier) {
  if (it.take("cluster")) return cluster_barrier(it);
  if (it.take("warp")) return nothing();  // the scheduler gathers the lanes before any instruction that says `sync`
  bool waits = !it.take("arrive");
  return [=, name = it[0], count = it.operands.size() > 1 ? it[1] : -1](Warp& warp) {
    NamedBarrier& barrier = warp.block.barriers.at(u32(warp.uniform(name)));
    if (warp.awaited_phase < 0) barrier.threads += LANES, warp.awaited_phase = barrier.phase;
    int wanted = count < 0 ? warp.block.live_threads : u32(warp.uniform(count));
    if (barrier.phase == warp.awaited_phase && barrier.threads >= wanted) barrier = {0, barrier.phase + 1};
    warp.stalled = waits && barrier.phase == warp.awaited_phase;
    if (!warp.stalled) warp.awaited_phase = -1;
  };
}

INSTRUCTION(bar) { return decode_barrier(it); }

INSTRUCTION(mapa) {
  it.take("shared::cluster");
  return lanewise(it, [](u64 address, u64 rank, u64, u64) { return u32(address + (rank + 1) * CLUSTER_WINDOW); });
}

INSTRUCTION(mbarrier) {
  it.take_any({"shared", "shared::cta", "shared::cluster"});
  if (it.take("init")) {
    return [place = it.operands.at(0), count = it[1]](Warp& warp) {
      int arrivals = warp.uniform(count);
      warp.each_lane([&](int lane) { warp.block.mbarriers[address_in(warp, place, lane)] = {arrivals, arrivals}; });
    };
  }
  if (it.take("inval")) {
    return [place = it.operands.at(0)](Warp& warp) {
      warp.each_lane([&](int lane) { warp.block.mbarriers.erase(address_in(warp, place, lane)); });
    };
  }
  if (it.take("try_wait") && it.take("parity")) {
    return [is_complete = it[0], place = it.operands.at(1), parity = it[2]](Warp& warp) {
      warp.each_lane([&](int lane) {
        warp.stalled |= warp.block.mbarrier(address_in(warp, place, lane)).phase % 2 == int(warp[parity][lane] & 1);
        warp[is_complete][lane] = true;
      });
    };
  }
  require(it.take("arrive"), "its operation is unknown");
  bool expects_bytes = it.take("expect_tx");
  return [=, place = it.operands.at(1), count = it.operands.size() > 2 ? it[2] : -1](Warp& warp) {
    warp.each_lane([&](int lane) {
      Mbarrier& barrier = warp.block.mbarrier(address_in(warp, place, lane));
      int amount = count < 0 ? 1 : warp[count][lane];
      barrier.bytes += expects_bytes ? amount : 0;
      barrier.pending -= expects_bytes ? 1 : amount;
      require(barrier.pending >= 0, "more threads arrive than the mbarrier expects");
      barrier.advance_if_complete();
    });
  };
}

// The scheduler lets the previous kernel end only when this block can do nothing else.
INSTRUCTION(griddepcontrol) {
  if (it.take("launch_dependents")) return nothing();
  it.take("wait");
  return [](Warp& warp) { warp.stalled = warp.block.awaits_previous_kernel = warp.block.unsettled; };
}

inline Action without_effect(Instruction& it) {
  it.modifiers.clear();
  return nothing();
}

INSTRUCTION(fence) { return without_effect(it); }
INSTRUCTION(membar) { return without_effect(it); }
INSTRUCTION(prefetch) { return without_effect(it); }
INSTRUCTION(setmaxnreg) { return without_effect(it); }
