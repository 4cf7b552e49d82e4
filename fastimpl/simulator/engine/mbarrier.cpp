// mbarrier. Its state lives outside shared memory, where a marker shows if something overwrites it.
#include "hazards.hpp"
#include "memory.hpp"
#include "table.hpp"

namespace sim {
namespace {

constexpr u64 kMarker = 0xfff7'fff5'fff3'fff1;
constexpr u32 kMaxCount = (1 << 20) - 1;

void complete_if_done(Block& block, Mbarrier& barrier) {
  if (barrier.pending || barrier.bytes) return;
  barrier.pending = barrier.expected;
  ++barrier.phase;
  block.stalls = 0;
  if (!block.checking()) return;
  barrier.open.at[kMbarrierAgents + (&barrier - block.mbarriers.data())] = barrier.phase;
  barrier.completed = barrier.open;
}

void locate_mbarriers(const Warp& warp, const Instr& in, u32 lanes, Places& at) {
  read_addresses(warp, in, 0, in.writes, at.address);
  locate(warp, in, in.flags & kShared, lanes, 8, true, at);
  if (at.shared != lanes) fail("out of bounds", in.pc, "an mbarrier must be in shared memory");
}

u32 checked_count(const Warp& warp, const Instr& in, int lane, u32 least) {
  u32 count = warp.reg(in.operand[in.writes + 1])[lane];
  if (count < least || count > kMaxCount)
    fail("invalid operand", in.pc, "thread %u gives an mbarrier a count of %u", warp.thread(lane), count);
  return count;
}

bool initialise(Warp& warp, const Instr& in, u32 lanes) {
  Block& block = *warp.block;
  Places at;
  locate_mbarriers(warp, in, lanes, at);
  if (block.checking()) block.shared_checker->write(warp, in, lanes, at.address, 8, kWrite, kAllLanes);
  for (int lane : Lanes{lanes}) {
    size_t i = 0;
    while (i < block.mbarriers.size() && block.mbarriers[i].address != at.address[lane]) ++i;
    if (i == kAgents - kMbarrierAgents)
      fail("unsupported", in.pc, "the simulator follows at most %zu mbarriers in a block", i);
    if (i == block.mbarriers.size()) block.mbarriers.emplace_back().address = at.address[lane];
    Mbarrier& barrier = block.mbarriers[i];
    barrier.expected = barrier.pending = checked_count(warp, in, lane, 1);
    barrier.bytes = 0;
    barrier.first_phase = barrier.phase;
    std::memcpy(at.host[lane], &kMarker, 8);
  }
  return true;
}

bool invalidate(Warp& warp, const Instr& in, u32 lanes) {
  Places at;
  locate_mbarriers(warp, in, lanes, at);
  for (int lane : Lanes{lanes}) std::memset(at.host[lane], 0xff, 8);
  return true;
}

enum ArrivalMode { kArrives = 1, kExpects = 2, kAfterCopies = 4 };

void arrive_one(Warp& warp, const Instr& in, int lane, Mbarrier& barrier) {
  s32 count = 1;
  if (in.arg & kExpects)
    barrier.bytes += checked_count(warp, in, lane, 0);
  else if (in.arg & kAfterCopies)
    count = bool(in.flags & kNoInc);  // otherwise it first adds one to the pending count
  else if (in.operand[in.writes + 1] != kAbsent)
    count = checked_count(warp, in, lane, 1);
  if (in.writes) warp.reg<u64>(in.operand[0])[lane] = barrier.phase;
  if (in.arg & kArrives) barrier.pending -= count;
  if (barrier.pending < 0)
    fail("mbarrier misuse", in.pc,
         "thread %u is one arrival more than the %d that the mbarrier expects in a phase", warp.thread(lane),
         barrier.expected);
  complete_if_done(*warp.block, barrier);
}

bool arrive_on_mbarrier(Warp& warp, const Instr& in, u32 lanes) {
  Block& block = *warp.block;
  Places at;
  locate_mbarriers(warp, in, lanes, at);
  if (in.arg & kAfterCopies)
    for (PendingCopy& copy : warp.copies) {
      block.shared_checker->land_copy(warp, copy, lanes & copy.lanes);
      copy.lanes &= ~lanes;
    }
  std::erase_if(warp.copies, [](const PendingCopy& copy) { return !copy.lanes; });
  const Mbarrier* released = nullptr;
  for (int lane : Lanes{lanes}) {
    Mbarrier& barrier = find_mbarrier(warp, in, lane, at.address[lane]);
    if (block.checking() && (in.arg & kArrives) && released != &barrier) warp.release(barrier.open, lanes);
    released = &barrier;
    arrive_one(warp, in, lane, barrier);
  }
  return true;
}

// The arg says that the operand is a parity, not the state that an arrival returned. A wait that would fail
// is put off until nothing else can run, so that spinning costs nothing and a deadlock shows.
bool wait_on_mbarrier(Warp& warp, const Instr& in, u32 lanes) {
  Places at;
  locate_mbarriers(warp, in, lanes, at);
  u32 passed = 0;
  const Mbarrier *barrier = nullptr, *acquired = nullptr;
  for (int lane : Lanes{lanes}) {
    if (!barrier || barrier->address != at.address[lane])
      barrier = &find_mbarrier(warp, in, lane, at.address[lane]);
    bool over = in.arg ? (barrier->phase - barrier->first_phase + warp.reg(in.operand[2])[lane]) & 1
                       : barrier->phase != warp.reg<u64>(in.operand[2])[lane];
    if (!over) continue;
    passed |= 1u << lane;
    if (warp.block->checking() && acquired != barrier) warp.acquire(barrier->completed);
    acquired = barrier;
  }
  if (!passed && !warp.block->stalled) return false;
  fill_lanes(warp.reg(in.operand[0]), 0, lanes);
  fill_lanes(warp.reg(in.operand[0]), ~0u, passed);
  return true;
}

}  // namespace

Mbarrier& find_mbarrier(Warp& warp, const Instr& in, int lane, u32 address) {
  Block& block = *warp.block;
  if (!std::memcmp(shared_bytes(warp, in, lane, address, 8, 8, true), &kMarker, 8))
    for (Mbarrier& barrier : block.mbarriers)
      if (barrier.address == address) {
        if (block.checking()) block.shared_checker->check_initialised(warp, in, lane, address);
        return barrier;
      }
  fail("mbarrier misuse", in.pc,
       "thread %u uses byte %u of shared memory, which holds no initialised mbarrier", warp.thread(lane),
       address - kSharedStart);
}

void complete_bytes(Block& block, Mbarrier& barrier, u32 bytes) {
  barrier.bytes -= bytes;
  complete_if_done(block, barrier);
}

void add_mbarrier(Table& t) {
  t.for_types("shared shared::cta shared::cluster release acquire relaxed cta cluster");
  t.add("mbarrier.init.b64 $", "m r", Kind::Effect, initialise);
  t.add("mbarrier.inval.b64 $", "m", Kind::Effect, invalidate);
  t.add("mbarrier.arrive.b64 noComplete $", "L m r?", Kind::Effect, arrive_on_mbarrier, kArrives, 32);
  t.add("mbarrier.arrive.expect_tx.b64 $", "L m r", Kind::Effect, arrive_on_mbarrier, kArrives | kExpects,
        32);
  t.add("mbarrier.expect_tx.b64 $", "m r", Kind::Effect, arrive_on_mbarrier, kExpects, 32);
  t.add("cp.async.mbarrier.arrive.b64 noinc $", "m", Kind::Effect, arrive_on_mbarrier,
        kArrives | kAfterCopies, 32);
  t.add("mbarrier.try_wait|test_wait.parity.b64 $", "P m r r?", Kind::Effect, wait_on_mbarrier, true, 32);
  t.add("mbarrier.try_wait|test_wait.b64 $", "P m l r?", Kind::Effect, wait_on_mbarrier, false, 32);
}

}  // namespace sim
