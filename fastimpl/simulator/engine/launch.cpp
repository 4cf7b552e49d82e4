// The library's C interface, and the setting up of launches and blocks.
#include <cfenv>
#include <cstdarg>
#include <cstdio>
#include <new>
#include <numeric>

#include "hazards.hpp"
#include "table.hpp"

namespace sim {

struct Encoded {  // mirrored in assembler.py
  u32 entry, flags, guard, negated, first, writes, operands, wide_addresses, target;
  s32 offset[3];
};

namespace {

constexpr u64 kStepsPerCall = 1 << 24;  // after which Python gets a chance to see Ctrl-C
constexpr u8 kPoison = 0xff;            // NaN in every floating-point format

struct Launch {
  Block block;
  u64 blocks, done, first, stride;
  Fault fault;
};

std::string format_list(const char* pattern, va_list args) {
  char text[4096];
  std::vsnprintf(text, sizeof text, pattern, args);
  return text;
}

Instr decode_instruction(const Encoded& encoded, const Program& program) {
  const Entry& entry = table().entries[encoded.entry];
  Instr in{entry.handler,
           entry.loop,
           &program.operands[encoded.first],
           u32(program.code.size()),
           encoded.flags,
           entry.arg,
           encoded.guard,
           encoded.negated ? kAllLanes : 0,
           encoded.target,
           {encoded.offset[0], encoded.offset[1], encoded.offset[2]},
           u16(encoded.writes),
           u16(encoded.operands),
           entry.cost,
           entry.kind,
           u8(encoded.wide_addresses),
           0,
           entry.operands[0] == 'L' || entry.operands[0] == 'D',
           entry.pattern.starts_with("mov.")};
  if (in.kind == Kind::Lanewise) {
    for (size_t i = 0; i < entry.operands.size(); i += 2)
      in.floats |= (entry.operands[i] == 'f' || entry.operands[i] == 'F') << i / 2;
    if (in.flags & (kRz | kRm | kRp | kFtz | kSat)) in.kind = Kind::Modified;
  }
  return in;
}

void prepare(Block& block) {
  const Program& program = *block.program;
  const Config& config = block.config;
  block.threads = config.block[0] * config.block[1] * config.block[2];
  block.warps.resize((block.threads + kLanes - 1) / kLanes);
  block.local.resize(size_t(program.local_bytes) * block.threads);
  block.storage.assign(block.warps.size() * program.register_bytes + config.shared_end + 64, kPoison);
  u8* next = block.storage.data() + -uintptr_t(block.storage.data()) % 64;
  for (Warp& warp : block.warps) {
    warp.block = &block;
    warp.index = &warp - block.warps.data();
    warp.registers = next;
    next += program.register_bytes;
    for (size_t i = 0; i < program.constants.size(); i += 2) {
      u64 operand = program.constants[i], value = program.constants[i + 1];
      if (operand & 1)
        std::fill_n(warp.reg<u64>(operand - 1), kLanes, value);
      else
        std::fill_n(warp.reg(operand), kLanes, u32(value));
    }
  }
  block.shared = next;
  block.recent_region = {};
  block.random_state = config.seed;
  if (!block.checking()) return;
  if (!block.shared_checker) block.shared_checker = std::make_unique<SharedChecker>(block);
  if (!block.global_checker) block.global_checker = std::make_unique<GlobalChecker>(block);
  block.global_checker->start_launch();
}

void start_warp(Warp& warp) {
  const Block& block = *warp.block;
  const Program& program = *block.program;
  u32 lanes = block.threads - warp.thread(0);
  warp.alive = lanes < kLanes ? (1u << lanes) - 1 : kAllLanes;
  warp.paths[0] = {0, warp.alive, false};
  warp.path_count = 1;
  warp.parked = warp.released = false;
  warp.register_budget = block.config.registers;
  warp.carries = 0;
  warp.clock = {};
  warp.clock.at[warp.index] = 1;
  warp.synced = warp.bulk_groups = warp.last_bulk_group = warp.wgmma_groups = warp.wgmma_fences = 0;
  warp.copies.clear();
  std::fill_n(warp.copy_groups, kLanes, 0);
  std::fill_n(warp.last_store, kLanes, 0);
  if (block.checking() && program.has_wgmma) warp.tags.assign(program.register_bytes / kSlotBytes, {});
  for (size_t i = 0; i < program.specials.size(); i += 2) {
    const Special& special = special_registers()[program.specials[i + 1]];
    for (int lane = 0; lane < kLanes; ++lane)
      warp.reg(program.specials[i])[lane] = special.value(warp, lane, special.axis);
  }
}

void start_block(Block& block, u64 number) {
  const u32* grid = block.config.grid;
  block.number = number;
  block.id[0] = number % grid[0];
  block.id[1] = number / grid[0] % grid[1];
  block.id[2] = number / grid[0] / grid[1];
  block.live_warps = u32((1ull << block.warps.size()) - 1);
  block.steps = block.stalls = block.spare_registers = 0;
  block.stalled = false;
  for (Barrier& barrier : block.barriers) barrier.arrived = 0;
  block.mbarriers.clear();
  std::memset(block.shared, kPoison, block.config.shared_end);
  std::fill(block.local.begin(), block.local.end(), kPoison);
  for (Warp& warp : block.warps) start_warp(warp);
  if (!block.checking()) return;
  block.shared_checker->start_block();
  block.global_checker->start_block();
}

void start_launch(Launch& launch, const Program* program, const Config& config) {
  Block& block = launch.block;
  block.program = program;
  block.config = config;
  prepare(block);
  launch.blocks = u64(config.grid[0]) * config.grid[1] * config.grid[2];
  launch.done = launch.first = 0;
  launch.stride = 1;
  if (!config.shuffle) return;
  // A stride that is coprime to the count visits every block once, with no list to store.
  launch.first = block.random() % launch.blocks;
  do launch.stride = 1 + block.random() % launch.blocks;
  while (std::gcd(launch.stride, launch.blocks) != 1);
}

void run_some_blocks(Launch& launch) {
  Block& block = launch.block;
  for (u64 steps = 0; launch.done < launch.blocks && steps < kStepsPerCall; steps += block.steps + 1024) {
    start_block(block, (launch.first + __uint128_t(launch.done++) * launch.stride) % launch.blocks);
    run_block(block);
    if (block.checking()) block.shared_checker->end_block();
  }
}

}  // namespace

std::string format(const char* pattern, ...) {
  va_list args;
  va_start(args, pattern);
  std::string text = format_list(pattern, args);
  va_end(args);
  return text;
}

void fail(const char* kind, u32 pc, const char* pattern, ...) {
  va_list args;
  va_start(args, pattern);
  Fault fault{kind, pc, format_list(pattern, args)};
  va_end(args);
  throw fault;
}

std::string describe_threads(const Warp& warp, u32 lanes) {
  std::string text = lanes & (lanes - 1) ? "threads " : "thread ";
  while (lanes) {
    int first = first_lane(lanes), last = first;
    while (last < 31 && (lanes >> (last + 1) & 1)) ++last;
    lanes &= ~1u << last;
    text += first == last ? format("%u", warp.thread(first))
                          : format("%u-%u", warp.thread(first), warp.thread(last));
    if (lanes) text += ", ";
  }
  return text;
}

u64 Block::random() {  // splitmix64
  u64 z = random_state += 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

}  // namespace sim

#pragma GCC visibility push(default)
extern "C" {

const char* sim_table() {
  static const std::string text = sim::describe_table();
  return text.c_str();
}

struct SimProgram {  // mirrored in native.py
  const sim::Encoded* code;
  const uint32_t* operands;
  const uint64_t* constants;
  const uint32_t* specials;
  uint32_t code_size, operands_size, constants_size, specials_size, register_bytes, local_bytes;
};

void* sim_new_program(const SimProgram* from) {
  auto* program = new sim::Program{{},
                                   {from->operands, from->operands + from->operands_size},
                                   {from->constants, from->constants + from->constants_size},
                                   {from->specials, from->specials + from->specials_size},
                                   from->register_bytes,
                                   from->local_bytes,
                                   false};
  program->operands.resize(from->operands_size + 5);  // a lanewise step reads five, whatever it uses
  for (uint32_t i = 0; i < from->code_size; ++i) {
    program->code.push_back(sim::decode_instruction(from->code[i], *program));
    program->has_wgmma |= sim::is_wgmma(program->code.back());
  }
  return program;
}

void sim_free_program(void* program) { delete static_cast<sim::Program*>(program); }

// A machine keeps its buffers from launch to launch, which saves their page faults.
void* sim_new_machine() { return new sim::Launch(); }

void sim_free_machine(void* machine) { delete static_cast<sim::Launch*>(machine); }

// Starts a launch, or with no `config` goes on with it. Returns null at its end, "" if blocks are left, and
// otherwise a fault: its kind, instruction, block and text, separated by tabs.
const char* sim_run(void* machine, const void* program, const sim::Config* config) {
  auto& launch = *static_cast<sim::Launch*>(machine);
  std::fenv_t callers;
  std::fegetenv(&callers);
  std::fesetenv(FE_DFL_ENV);  // the caller may be flushing subnormals
  launch.fault.kind = nullptr;
  try {
    if (config) sim::start_launch(launch, static_cast<const sim::Program*>(program), *config);
    sim::run_some_blocks(launch);
  } catch (sim::Fault& fault) {
    launch.fault = fault;
  } catch (std::bad_alloc&) {
    launch.fault = {"launch limit", 0, "the simulator ran out of memory"};
  }
  std::fesetenv(&callers);
  sim::Fault& fault = launch.fault;
  if (!fault.kind) return launch.done < launch.blocks ? "" : nullptr;
  const uint32_t* id = launch.block.id;
  fault.text = sim::format("%s\t%u\t(%u, %u, %u)\t", fault.kind, fault.pc, id[0], id[1], id[2]) + fault.text;
  return fault.text.c_str();
}
}
#pragma GCC visibility pop
