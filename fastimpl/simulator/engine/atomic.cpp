// atom and red. Lanes take their turns in order, or in a shuffled order if the launch is shuffled.
#include <algorithm>
#include <cmath>
#include <functional>

#include "formats.hpp"
#include "hazards.hpp"
#include "memory.hpp"
#include "table.hpp"

namespace sim {
namespace {

template <class T, class F>
void apply(u8* memory, const u8* value) {
  T old, operand;
  std::memcpy(&old, memory, sizeof(T));
  std::memcpy(&operand, value, sizeof(T));
  T result = F{}(old, operand);
  std::memcpy(memory, &result, sizeof(T));
}

struct Operation {
  const char* name;
  u32 bytes;
  char letter;
  Reducer reducer;  // null for compare-and-swap
};

template <class T, class F>
Operation operation(const char* name, F) {
  return {name, sizeof(T), Lane<T>::letter, apply<T, F>};
}

template <const Format& F>
u32 add_halves(u32 a, u32 b) {
  return narrow<F, false>(widen<F>(a & 0xffff) + widen<F>(b & 0xffff));
}

template <const Format& F>
u32 add_half_pairs(u32 a, u32 b) {
  return add_halves<F>(a, b) | add_halves<F>(a >> 16, b >> 16) << 16;
}

template <const Format& F, bool kLarger>
struct PickHalf {
  u16 operator()(u16 a, u16 b) const {
    return narrow<F, false>(pick_half(widen<F>(a), widen<F>(b), kLarger, 0));
  }
};

float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }

const std::vector<Operation>& operations() {
  auto sum = [](auto a, auto b) { return a + b; };
  auto least = [](auto a, auto b) { return std::min(a, b); };
  auto most = [](auto a, auto b) { return std::max(a, b); };
  auto both = [](auto a, auto b) { return a & b; };
  auto either = [](auto a, auto b) { return a | b; };
  auto differ = [](auto a, auto b) { return a ^ b; };
  auto replace = [](auto, auto b) { return b; };
  static const std::vector<Operation> all = {
      operation<u32>("add.u32", sum),
      operation<s32>("add.s32", sum),
      operation<u64>("add.u64", sum),
      operation<double>("add.f64", sum),
      operation<float>("add.f32", [](float a, float b) { return flushed(flushed(a) + flushed(b)); }),
      operation<u16>("add.f16", [](u32 a, u32 b) { return add_halves<kF16>(a, b); }),
      operation<u16>("add.bf16", [](u32 a, u32 b) { return add_halves<kBf16>(a, b); }),
      operation<u32>("add.f16x2", [](u32 a, u32 b) { return add_half_pairs<kF16>(a, b); }),
      operation<u32>("add.bf16x2", [](u32 a, u32 b) { return add_half_pairs<kBf16>(a, b); }),
      operation<u32>("min.u32", least),
      operation<s32>("min.s32", least),
      operation<u64>("min.u64", least),
      operation<s64>("min.s64", least),
      operation<u32>("max.u32", most),
      operation<s32>("max.s32", most),
      operation<u64>("max.u64", most),
      operation<s64>("max.s64", most),
      operation<u32>("and.b32", both),
      operation<u64>("and.b64", both),
      operation<u32>("or.b32", either),
      operation<u64>("or.b64", either),
      operation<u32>("xor.b32", differ),
      operation<u64>("xor.b64", differ),
      operation<u32>("exch.b32", replace),
      operation<u64>("exch.b64", replace),
      operation<u32>("inc.u32", [](u32 a, u32 b) { return a >= b ? 0 : a + 1; }),
      operation<u32>("dec.u32", [](u32 a, u32 b) { return !a || a > b ? b : a - 1; }),
      {"cas.b16", 2, 'r', nullptr},
      {"cas.b32", 4, 'r', nullptr},
      {"cas.b64", 8, 'l', nullptr},
  };
  return all;
}

// The arg is 256 * the vector's length + the operation.
bool atomic(Warp& warp, const Instr& in, u32 lanes) {
  const Operation& op = operations()[in.arg & 0xff];
  const u32 length = in.arg >> 8, bytes = op.bytes * length, stride = std::max(op.bytes, 4u);
  Places at;
  read_addresses(warp, in, 0, in.writes, at.address);
  locate(warp, in, in.flags & (kGlobal | kShared), lanes, bytes, true, at);
  if (warp.block->checking()) {
    record_global(warp, in, at, bytes, true, true);
    warp.block->shared_checker->write(warp, in, at.shared, at.address, bytes, kAtomic, 0);
  }
  const u32* source = in.operand + in.writes + 1;
  const u32 turn = warp.block->config.shuffle ? warp.block->random() % kLanes : 0;
  for (u32 step = 0; step < kLanes; ++step) {
    u32 lane = step ^ turn;
    for (u32 i = 0; i < length && (lanes >> lane & 1); ++i) {
      u8* memory = at.host[lane] + i * op.bytes;
      const u8* value = warp.reg<u8>(source[i]) + lane * stride;
      u64 old = 0;
      std::memcpy(&old, memory, op.bytes);
      if (op.reducer)
        op.reducer(memory, value);
      else if (!std::memcmp(memory, value, op.bytes))
        std::memcpy(memory, warp.reg<u8>(source[1]) + lane * stride, op.bytes);
      if (in.writes) std::memcpy(warp.reg<u8>(in.operand[i]) + lane * stride, &old, stride);
    }
  }
  return true;
}

}  // namespace

Reducer find_reducer(const std::string& name) {
  if (name == "add.f32")
    return apply<float, std::plus<float>>;  // An H200 keeps the subnormals that atom flushes.
  for (const Operation& op : operations())
    if (op.name == name) return op.reducer;
  // These are not in the table: without a vector, only bulk reductions have them.
  return name == "min.f16"    ? apply<u16, PickHalf<kF16, false>>
         : name == "max.f16"  ? apply<u16, PickHalf<kF16, true>>
         : name == "min.bf16" ? apply<u16, PickHalf<kBf16, false>>
         : name == "max.bf16" ? apply<u16, PickHalf<kBf16, true>>
                              : nullptr;
}

void add_atomic(Table& t) {
  t.for_types(
      "global shared shared::cta shared::cluster relaxed acquire release acq_rel cta cluster gpu sys noftz "
      "L2::*");
  for (const Operation& op : operations()) {
    std::string name = op.name, verb = name.substr(0, name.find('.')), type = name.substr(verb.size() + 1);
    bool vectors = verb == "add" && (type[0] == 'f' || type[0] == 'b') && op.bytes < 8;
    for (u32 length = 1; length == 1 || (vectors && length * op.bytes <= 16); length *= 2) {
      std::string rest = verb + (length > 1 ? format(".v%u.", length) : ".") + type + " $";
      std::string sources =
          op.reducer ? format("m %c%u l?", op.letter, length) : format("m %c %c", op.letter, op.letter);
      u32 arg = length << 8 | (&op - operations().data());
      t.add("atom." + rest, format("%c%u ", op.letter - 'a' + 'A', length) + sources, Kind::Effect, atomic,
            arg, 64)
          .flow = Flow::Stores;
      if (op.reducer) t.add("red." + rest, sources, Kind::Effect, atomic, arg, 64).flow = Flow::Stores;
    }
  }
}

}  // namespace sim
