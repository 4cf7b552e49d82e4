#include "hazards.hpp"

#include "memory.hpp"

namespace sim {
namespace {

std::string describe(Access access) {
  u32 thread = access.thread();
  switch (access.touch()) {
    case kRead:
      return format("a read by thread %u", thread);
    case kReadByMany:
      return format("a read by thread %u and others of its warp", thread);
    case kBulkRead:
      return format("a TMA store issued by thread %u", thread);
    case kWgmmaRead:
      return format("a wgmma of threads %u-%u", thread, thread + 127);
    case kAtomic:
      return format("an atomic by thread %u", thread);
    case kCopyInFlight:
    case kCopyLanded:
      return format("a cp.async by thread %u", thread);
    case kBulkWrite:
      return format("a TMA load issued by thread %u", thread);
    default:
      return format("a write by thread %u", thread);
  }
}

}  // namespace

void SharedChecker::report(Access now, Access earlier, u32 address) const {
  Touch touch = earlier.touch();
  if (touch == kNone)
    fail("unwritten shared memory", now.pc(),
         "%s touches byte %u of shared memory, which nothing has written so far", describe(now).c_str(),
         address - kSharedStart);
  bool in_flight = touch == kCopyInFlight || touch == kBulkWrite || touch == kBulkRead || touch == kWgmmaRead;
  const char* kind = !in_flight             ? "shared-memory race"
                     : now.touch() < kWrite ? "use before wait"
                                            : "buffer in flight";
  fail(kind, now.pc(), "%s touches byte %u of shared memory, but %s %s at @%u@", describe(now).c_str(),
       address - kSharedStart, in_flight ? "is not ordered after a wait for" : "no barrier orders it after",
       describe(earlier).c_str(), earlier.pc());
}

void SharedChecker::report_unfenced(Access now, Access write, u32 address) const {
  fail("missing proxy fence", now.pc(),
       "%s reads byte %u of shared memory with no fence.proxy.async after %s at @%u@", describe(now).c_str(),
       address - kSharedStart, describe(write).c_str(), write.pc());
}

inline void SharedChecker::check_readable(const Viewer& viewer, Access now, Access write, u32 address) const {
  if (write.touch() == kNone || !viewer.sees(write, now.thread())) report(now, write, address);
}

void SharedChecker::read(const Viewer& viewer, Access now, u32 address, u32 bytes) {
  const bool asynchronous = now.touch() == kBulkRead || now.touch() == kWgmmaRead;
  shadow_.each(address, bytes, false, [&](Cell& cell, u32 at) {
    Access write = cell.write;
    check_readable(viewer, now, write, at);
    if (asynchronous && (write.touch() == kWrite || write.touch() == kAtomic) &&
        write.epoch() > viewer.clock->at[kFencedAgents + write.agent()])
      report_unfenced(now, write, at);
    for (Access& earlier : cell.reads)
      if (earlier.agent() == now.agent() || earlier.touch() == kNone) {
        earlier = asynchronous || viewer.sees(earlier, now.thread()) ? now : now.as(kReadByMany);
        return;
      }
    Access* spare = &cell.reads[now.agent() % kReaders];
    for (Access& earlier : cell.reads)
      if (viewer.sees(earlier, now.thread())) spare = &earlier;
    *spare = now;
  });
}

void SharedChecker::write(const Viewer& viewer, Access now, u32 address, u32 bytes, bool unchanged) {
  shadow_.each(address, bytes, true, [&](Cell& cell, u32 at) {
    Access write = cell.write;
    if (now.touch() == kAtomic && write.touch() != kAtomic) check_readable(viewer, now, write, at);
    if (!viewer.sees(write, now.thread()) && !(now.touch() == kAtomic && write.touch() == kAtomic)) {
      // Compilers let several threads store one value to one place, and the order of those cannot matter.
      if (!unchanged || write.touch() != now.touch()) report(now, write, at);
    } else {
      for (Access earlier : cell.reads)
        if (!viewer.sees(earlier, now.thread())) report(now, earlier, at);
    }
    cell = {now, {}};
  });
}

SIM_INLINE_ALL void SharedChecker::read(const Warp& warp, const Instr& in, u32 lanes, const u64* address,
                                        u32 bytes) {
  // Lanes often read the same place. Two of them tell the checker all that the rest would.
  u32 seen[64] = {};
  const Viewer viewer(warp);
  const int shift = __builtin_ctz(bytes);
  for (int lane : Lanes{lanes}) {
    u32 at = address[lane], &entry = seen[(at >> shift) % 64];
    if (entry == 2 * at + 1) continue;
    entry = 2 * at + (entry == 2 * at);
    read(viewer, {kRead, warp.index, warp.thread(lane), in.pc, warp.clock.at[warp.index]}, at, bytes);
  }
}

SIM_INLINE_ALL void SharedChecker::write(const Warp& warp, const Instr& in, u32 lanes, const u64* address,
                                         u32 bytes, Touch touch, u32 unchanged) {
  const Viewer viewer(warp);
  for (int lane : Lanes{lanes})
    write(viewer, {touch, warp.index, warp.thread(lane), in.pc, warp.clock.at[warp.index]}, address[lane],
          bytes, unchanged >> lane & 1);
}

void SharedChecker::land_copy(const Warp& warp, const PendingCopy& copy, u32 lanes) {
  for (int lane : Lanes{lanes})
    shadow_.each(copy.address[lane], copy.bytes, false, [&](Cell& cell, u32) {
      if (cell.write.touch() == kCopyInFlight && cell.write.thread() == warp.thread(lane))
        cell.write = {kCopyLanded, warp.index, warp.thread(lane), copy.pc, warp.clock.at[warp.index]};
    });
}

void SharedChecker::check_initialised(const Warp& warp, const Instr& in, int lane, u32 address) {
  shadow_.each(address, 8, false, [&](Cell& cell, u32 at) {
    check_readable(Viewer(warp), {kRead, warp.index, warp.thread(lane), in.pc, 0}, cell.write, at);
  });
}

// The next block gets this one's shared memory, so TMA must be done with it.
void SharedChecker::end_block() const {
  Clock known{};
  for (const Warp& warp : block_.warps) known.join(warp.clock);
  for (size_t i = 0; i < block_.mbarriers.size(); ++i)
    if (block_.mbarriers[i].copy_phase > known.at[kMbarrierAgents + i])
      fail("buffer in flight", block_.mbarriers[i].copy_pc,
           "the block ends, and nothing has waited for this TMA load by thread %u",
           block_.mbarriers[i].copy_thread);
  for (const Warp& warp : block_.warps)
    if (warp.last_bulk_group > known.at[kBulkAgents + warp.index])
      fail("buffer in flight", warp.last_bulk_pc,
           "the block ends, and warp %u has not waited for this TMA store", warp.index);
}

void GlobalChecker::start_launch() {
  shadow_.reset(0);
  pages_.clear();
  blocks_.clear();
  last_page_ = kNoPage;
}

void GlobalChecker::start_block() {
  blocks_.push_back({block_.number, 0});
  fences_ = 0;
  acquired_ = false;
}

void GlobalChecker::report(u32 pc, u32 thread, u64 address, bool writes, Cell earlier) const {
  if (earlier.block == blocks_.size())
    fail("global-memory race", pc,
         "thread %u %s %s, but no barrier orders it after a write by thread %u at @%u@", thread,
         writes ? "writes" : "reads", describe_global(block_, address).c_str(), earlier.thread, earlier.pc);
  const u32* grid = block_.config.grid;
  u64 other = blocks_[earlier.block - 1].number;
  fail("race between blocks", pc, "thread %u %s %s, which thread %u of block (%u, %u, %u) wrote at @%u@",
       thread, writes ? "writes" : "reads", describe_global(block_, address).c_str(), earlier.thread,
       u32(other % grid[0]), u32(other / grid[0] % grid[1]), u32(other / grid[0] / grid[1]), earlier.pc);
}

void GlobalChecker::check(const Warp* warp, u32 pc, u32 flags, u32 thread, u64 address, u64 bytes, bool reads,
                          bool writes, bool unchanged) {
  const bool strong = flags & kStrong;
  const Cell now{u32(blocks_.size()), fences_, pc, thread, strong, warp ? warp->clock.at[warp->index] : 0};
  const auto is_after = [&](Cell cell) {
    if (cell.block != now.block) return acquired_ && cell.fences < blocks_[cell.block - 1].published;
    // Once the block has read a signal, that may be what orders its threads.
    return !warp || !cell.epoch || unchanged || acquired_ ||
           Viewer(*warp).sees({kWrite, u32(cell.thread / kLanes), cell.thread, cell.pc, cell.epoch}, thread);
  };
  for_each_piece(address, bytes, [&](u64 at, u32 size) {
    if (at / kPage != last_page_ || (writes && last_place_ == kNoPage)) {
      last_page_ = at / kPage;
      auto found = pages_.find(last_page_);
      last_place_ = found != pages_.end() ? found->second
                    : writes              ? pages_[last_page_] = shadow_.extend(kPage)
                                          : kNoPage;
    }
    if (last_place_ == kNoPage) return;
    shadow_.each(last_place_ + at % kPage, size, writes, [&](Cell& cell, u64 place) {
      if (cell.block && !(strong && cell.strong) && !is_after(cell))
        report(pc, thread, last_page_ * kPage + place % kPage, writes, cell);
      if (writes) cell = now;
    });
  });
  if (strong && writes) blocks_.back().published = fences_ += bool(flags & kRelease);
  acquired_ |= strong && reads;
}

}  // namespace sim
