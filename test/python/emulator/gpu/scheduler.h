// Runs one cluster, which is usually one block. Its warps take turns in a seeded random order, each for as long as it
// can, so that a missing barrier lets one run far ahead of the others.
#pragma once

#include <random>
#include <utility>

#include "instruction.h"

struct Step {
  Action action;
  int guard;  // a predicate's register
  bool is_negated;
  bool is_collective;  // it waits for all the lanes of its warp
};

struct Kernel {
  std::vector<Step> steps;
  std::vector<u64> initial_values;  // of the registers
};

// The first registers, in the order of `SPECIAL_REGISTERS` in ptx.py.
enum { THREAD_INDEX, LANE_INDEX, BLOCK_X, BLOCK_Y, GRID_WIDTH };

class Scheduler {
  static constexpr u64 MOST_STEPS = 200'000'000;  // for one cluster

  const Kernel& kernel;
  u64* executions;  // of each step
  u64 steps_taken = 0;

  // The earliest path goes first, so that lanes which have parted meet again.
  Warp::Path take_path(Warp& warp) {
    auto rank = [&](Warp::Path path) { return std::pair(kernel.steps.at(path.counter).is_collective, path.counter); };
    auto first = std::ranges::min_element(warp.paths, {}, rank);
    Warp::Path path = *first;
    warp.paths.erase(first);
    return path;
  }

  void run_until_stalled(Warp& warp) {
    while (!warp.paths.empty()) {
      auto [counter, lanes] = take_path(warp);
      const Step& step = kernel.steps.at(current = counter);
      warp.active = warp.departed = warp.stalled = 0;
      for (int lane = 0; lane < LANES; lane++) warp.active |= ((warp[step.guard][lane] & 1) ^ step.is_negated) << lane;
      if (warp.active &= lanes) step.action(warp);
      if (warp.stalled) return warp.jump(counter, lanes);
      executions[counter] += warp.active != 0;
      if (u32 staying = lanes & ~warp.departed) warp.jump(counter + 1, staying);
      require(++steps_taken < MOST_STEPS, "the block seems never to end");
    }
  }

  // One thing that the block's warps may be waiting for happens, if there is any.
  static bool unblock(Block& block, std::minstd_rand& random) {
    if (block.bulk_copies.empty()) return block.awaits_previous_kernel && std::exchange(block.unsettled, nullptr);
    auto copy = block.bulk_copies.begin() + random() % block.bulk_copies.size();
    (*copy)();
    block.bulk_copies.erase(copy);
    return true;
  }

 public:
  u32 current = 0;  // the step that an error is about

  Scheduler(const Kernel& kernel, u64* executions) : kernel(kernel), executions(executions) {}

  void run(std::deque<Block>& cluster, int first_block, int grid_width) {
    static std::vector<Register> registers;  // kept, since fresh pages take longer than most kernels
    size_t count = kernel.initial_values.size(), in_block = cluster[0].live_threads / LANES;
    registers.resize(std::max(registers.size(), count * in_block * cluster.size()));
    std::deque<Warp> warps;
    std::vector<Warp*> turns;
    while (warps.size() < in_block * cluster.size()) {
      int rank = warps.size() / in_block, number = warps.size() % in_block, index = first_block + rank;
      Warp& warp = warps.emplace_back(Warp{cluster[rank], number, &registers[warps.size() * count]});
      for (size_t each = 0; each < count; each++) warp[each].fill(kernel.initial_values[each]);
      for (int lane = 0; lane < LANES; lane++)
        warp[THREAD_INDEX][lane] = LANES * number + lane, warp[LANE_INDEX][lane] = lane;
      warp[BLOCK_X].fill(index % grid_width), warp[BLOCK_Y].fill(index / grid_width), warp[GRID_WIDTH].fill(grid_width);
      turns.push_back(&warp);
    }

    std::minstd_rand random(first_block + 1);
    for (steps_taken = 0; std::ranges::any_of(cluster, &Block::live_threads);) {
      u64 before = steps_taken;
      std::ranges::shuffle(turns, random);
      for (Warp* warp : turns) run_until_stalled(*warp);
      for (Block& block : cluster)
        require(block.live_threads || block.bulk_copies.empty(),
                "the block ends while TMA still writes to its shared memory");
      if (steps_taken > before) continue;
      // The first block gets its way for as long as it can, and so runs ahead of its neighbours.
      bool goes_on = std::ranges::any_of(cluster, [&](Block& block) { return unblock(block, random); });
      require(goes_on, "every warp of the block waits, and for ever");
    }
  }
};
