// mma.sync with f32 accumulators.
#include "table.hpp"
#include "tensor_core.hpp"

namespace sim {
namespace {

// The arg is 8 * the number of B's registers + the input type. A has twice as many.
bool mma_sync(Warp& warp, const Instr& in, u32 lanes) {
  if (lanes != kAllLanes)
    fail("divergent barrier", in.pc, "it needs a whole warp, and has only %s",
         describe_threads(warp, lanes).c_str());
  const Input input = Input(in.arg % 8);
  const int count = in.arg / 8, depth = 16 * count / input_bytes(input);
  Fragment<16> a;
  Fragment<8> b;
  a.gather(warp, in.operand + 4, 2 * count, input);
  b.gather(warp, in.operand + 4 + 2 * count, count, input);
  a.decode(input, depth);
  b.decode(input, depth);
  multiply_tile(adder_for(warp.block->config.arch, input), depth, a, b, warp, in.operand + 4 + 3 * count,
                in.operand);
  return true;
}

}  // namespace

void add_mma(Table& t) {
  for (Input input : {kInF16, kInBf16, kInTf32})
    for (int count : {1, 2}) {
      t.for_types(kInputNames[input]);
      t.add(format("mma.sync.aligned.m16n8k%d.row.col.f32.$.$.f32", 16 * count / input_bytes(input)),
            format("F4 r%d r%d f4", 2 * count, count), Kind::Converged, mma_sync, 8 * count + input, 128);
    }
}

}  // namespace sim
