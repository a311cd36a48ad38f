// The functions that machine.py calls. Each returns null, or the text of an error.

#include <setjmp.h>
#include <signal.h>

#include <sstream>

#include "arithmetic.h"
#include "barriers.h"
#include "bits.h"
#include "conversions.h"
#include "copies.h"
#include "lanes.h"
#include "memory.h"
#include "scheduler.h"
#include "tensor_cores.h"

namespace {

// Turns exceptions into their text. An access to unmapped memory becomes one too, and so fails only its own test.
const char* error_of(const std::function<void()>& work) {
  static std::string error;
  static sigjmp_buf escape;
  struct sigaction ours = {}, previous;
  ours.sa_handler = [](int) { siglongjmp(escape, 1); };
  sigaction(SIGSEGV, &ours, &previous);
  error.clear();
  try {
    if (sigsetjmp(escape, true)) error = "the address is illegal";
    else work();
  } catch (const std::exception& exception) {
    error = exception.what();
  }
  sigaction(SIGSEGV, &previous, nullptr);
  return error.empty() ? nullptr : error.c_str();
}

Step decoded(const char* opcode, std::vector<Operand> operands, int guard, bool is_negated) {
  Instruction it{.operands = std::move(operands)};
  std::istringstream words(opcode);
  std::getline(words, it.name, '.');
  for (std::string word; std::getline(words, word, '.');) {
    auto type = std::ranges::find(TYPES, word, &Type::name);
    if (type != std::end(TYPES)) it.types.push_back(*type);
    else it.modifiers.insert(word);
  }
  require(decoders.contains(it.name), "the emulator does not know this instruction");
  bool is_collective = it.take_any({"sync", "aligned"});
  Action action = decoders[it.name](it);
  if (!it.modifiers.empty()) throw std::runtime_error("the emulator does not know ." + *it.modifiers.begin());
  return {action, guard, is_negated, is_collective};
}

}  // namespace

extern "C" {

Kernel* new_kernel(const u64* initial_values, int count) {
  return new Kernel{{}, {initial_values, initial_values + count}};
}

// `numbers` holds the registers of each operand in turn, and a -1 after each operand.
const char* add_step(Kernel* kernel, const char* opcode, const int* numbers, int count, int guard, bool is_negated) {
  std::vector<Operand> operands(1);
  for (int index = 0; index < count; index++) {
    if (numbers[index] < 0) operands.emplace_back();
    else operands.back().push_back(numbers[index]);
  }
  operands.pop_back();
  return error_of([&] { kernel->steps.push_back(decoded(opcode, operands, guard, is_negated)); });
}

// Runs the clusters one after another, in `order`. With `overlaps` they may start before the last launch has ended.
const char* launch(Kernel* kernel, const u8* parameters, const int* order, int clusters, int grid_width,
                   int cluster_size, int threads, int shared_bytes, bool overlaps, u64* executions, u32* failed_step) {
  static Footprint previous;
  Footprint written;
  Scheduler scheduler(*kernel, executions);
  const char* error = error_of([&] {
    for (int turn = 0; turn < clusters; turn++) {
      std::deque<Block> cluster;
      for (int rank = 0; rank < cluster_size; rank++) {
        std::vector<u8> memory(shared_bytes, POISON);
        cluster.push_back({cluster, parameters, std::move(memory), threads, overlaps ? &previous : nullptr, &written});
      }
      scheduler.run(cluster, order[turn] * cluster_size, grid_width);
    }
  });
  previous = std::move(written);
  *failed_step = scheduler.current;
  return error;
}
}
