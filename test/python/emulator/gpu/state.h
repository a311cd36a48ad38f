// What a thread block and its warps consist of.
#pragma once

#include <array>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "numbers.h"

constexpr int LANES = 32;
constexpr u8 POISON = 0xFF;         // NaN in every format that has one
constexpr u32 SHARED_START = 1024;  // the driver keeps the first KiB of shared memory
constexpr u32 CLUSTER_WINDOW = 1 << 24;  // mapa puts a block's shared memory at this times its rank plus one

using Register = std::array<u64, LANES>;

inline void require(bool condition, const char* otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

// The bytes of global memory that a launch wrote.
class Footprint {
  std::unordered_map<u64, u64> lines;  // a bit for each of 64 bytes

 public:
  void add(u64 address, int size) { lines[address / 64] |= low_bits(-1, size) << address % 64; }
  bool contains(u64 address) const {
    auto line = lines.find(address / 64);
    return line != lines.end() && line->second >> address % 64 & 1;
  }
};

struct NamedBarrier {
  int threads = 0;  // that have arrived
  int phase = 0;
};

struct Mbarrier {
  int expected, pending;  // arrivals
  int bytes = 0;          // that copies have yet to bring
  int phase = 0;

  void advance_if_complete() {
    if (pending == 0 && bytes == 0) pending = expected, phase++;
  }
};

struct Block {
  std::deque<Block>& cluster;  // this block and its neighbours, by rank
  const u8* parameters;
  std::vector<u8> shared_memory;
  int live_threads;
  const Footprint* unsettled;  // what the previous kernel may still be writing; null once this block has waited
  Footprint* written;
  std::array<NamedBarrier, 16> barriers{};
  std::map<u32, Mbarrier> mbarriers{};
  std::deque<std::function<void()>> bulk_copies{};  // TMA's, in flight
  bool awaits_previous_kernel = false;
  int threads_at_cluster_barrier = 0;

  Block& neighbour(u32 rank) {
    require(rank < cluster.size(), "the cluster has no block of that rank");
    require(cluster[rank].live_threads, "that block of the cluster has ended");
    return cluster[rank];
  }

  u8* shared(u32 address, int size, int alignment) {
    require(address >= SHARED_START && u64{address} + size <= SHARED_START + shared_memory.size(),
            "the address is outside the block's shared memory");
    require(address % alignment == 0, "the address is misaligned");
    return &shared_memory[address - SHARED_START];
  }

  Mbarrier& mbarrier(u32 address) {
    if (address >= CLUSTER_WINDOW) return neighbour(address / CLUSTER_WINDOW - 1).mbarrier(address % CLUSTER_WINDOW);
    require(mbarriers.contains(address), "no mbarrier has been initialized at the address");
    return mbarriers.at(address);
  }

  void read_global(void* target, u64 address, int size) const {
    std::memcpy(target, reinterpret_cast<void*>(address), size);
    for (int byte = 0; unsettled && byte < size; byte++)
      if (unsettled->contains(address + byte)) static_cast<u8*>(target)[byte] = POISON;
  }

  void write_global(u64 address, const void* source, int size) {
    std::memcpy(reinterpret_cast<void*>(address), source, size);
    written->add(address, size);
  }
};

// Asynchronous operations, committed in groups. Each ends only when a wait demands it.
class Groups {
  std::deque<std::vector<std::function<void()>>> groups{1};  // the last one is open

 public:
  void add(std::function<void()> finish) { groups.back().push_back(std::move(finish)); }
  void commit() { groups.emplace_back(); }
  void finish_all_but(size_t newest) {
    for (; groups.size() > newest + 1; groups.pop_front())
      for (auto& finish : groups.front()) finish();
  }
};

struct Warp {
  // Lanes that are at the same instruction.
  struct Path {
    u32 counter, lanes;
  };

  Block& block;
  int index;
  Register* registers;
  std::vector<Path> paths{{0, ~0u}};
  u32 active = 0;        // the lanes that execute the current instruction
  u32 departed = 0;      // those of them that it sent elsewhere
  bool stalled = false;  // it must be tried again
  int awaited_phase = -1;
  Groups copies{}, wgmmas{};

  Register& operator[](int number) { return registers[number]; }
  int first_lane() const { return std::countr_zero(active); }
  u64 uniform(int number) { return registers[number][first_lane()]; }
  void require_all_lanes() const { require(active == ~0u, "only a part of the warp executes it"); }

  void each_lane(auto function) {
    for (u32 left = active; left; left &= left - 1) function(std::countr_zero(left));
  }

  void jump(u32 counter, u32 lanes) {
    departed |= lanes;
    for (auto& path : paths)
      if (path.counter == counter) return void(path.lanes |= lanes);
    paths.push_back({counter, lanes});
  }
};
