// Hazard checks. Copies and wgmma take effect at once in the simulator, so a kernel that forgets to wait
// would still get the right answer. Instead each access is recorded with its agent's epoch, synchronisation
// passes vector clocks around, and an access is a hazard if its clock does not cover a conflicting record.
#pragma once

#include <unordered_map>

#include "machine.hpp"
#include "shadow.hpp"

namespace sim {

enum Touch : u64 {
  kNone,
  kRead,
  kReadByMany,  // lanes of one warp
  kBulkRead,
  kWgmmaRead,
  kWrite,
  kAtomic,
  kCopyInFlight,  // cp.async
  kCopyLanded,
  kBulkWrite,
};

// A Touch, agent, thread, instruction and epoch in one word.
class Access {
 public:
  Access() = default;
  Access(Touch touch, u32 agent, u32 thread, u32 pc, u32 epoch)
      : bits_(touch | agent << 4 | thread << 12 | u64(pc) << 22 | u64(epoch) << 39) {}
  Touch touch() const { return Touch(bits_ & 15); }
  u32 agent() const { return bits_ >> 4 & 0xff; }
  u32 thread() const { return bits_ >> 12 & 0x3ff; }
  u32 pc() const { return bits_ >> 22 & 0x1ffff; }  // assembler.py keeps kernels this short
  u32 epoch() const { return bits_ >> 39; }
  Access as(Touch touch) const { return {touch, agent(), thread(), pc(), epoch()}; }

 private:
  u64 bits_;
};

struct Viewer {  // who makes an access, and what they know to be over
  const Clock* clock;
  u32 warp, synced;

  explicit Viewer(const Warp& of) : clock(&of.clock), warp(of.index), synced(of.synced) {}
  explicit Viewer(const Clock& collective) : clock(&collective), warp(kAgents), synced(0) {}

  bool sees(Access earlier, u32 thread) const {
    if (earlier.touch() == kCopyInFlight) return false;
    const u32 agent = earlier.agent(), epoch = earlier.epoch();
    if (epoch <= (agent == warp ? synced : clock->at[agent])) return true;
    if (agent == warp && earlier.thread() == thread && earlier.touch() != kReadByMany) return true;
    return agent < kLanes && epoch <= clock->at[kSomeLanes + agent] &&
           (clock->lanes[agent] >> earlier.thread() % kLanes & 1);
  }
};

class SharedChecker {
 public:
  explicit SharedChecker(const Block& block) : block_(block) {}
  void start_block() { shadow_.reset(block_.config.shared_end); }
  void end_block() const;

  // One instruction of a warp. `unchanged` has the lanes that store what is there already.
  void read(const Warp&, const Instr&, u32 lanes, const u64* address, u32 bytes);
  void write(const Warp&, const Instr&, u32 lanes, const u64* address, u32 bytes, Touch, u32 unchanged);

  // One aligned piece of up to 16 bytes.
  void read(const Viewer&, Access, u32 address, u32 bytes);
  void write(const Viewer&, Access, u32 address, u32 bytes, bool unchanged);

  void land_copy(const Warp&, const PendingCopy&, u32 lanes);
  void check_initialised(const Warp&, const Instr&, int lane, u32 mbarrier_address);

 private:
  // Keeping every reader would cost a clock per byte. With fewer, a race may be missed but none is invented.
  static constexpr int kReaders = 3;
  struct Cell {
    Access write, reads[kReaders];
  };
  void check_readable(const Viewer&, Access, Access write, u32 address) const;
  SIM_FAILS void report(Access now, Access earlier, u32 address) const;
  SIM_FAILS void report_unfenced(Access now, Access write, u32 address) const;

  const Block& block_;
  Shadow<Cell> shadow_;
};

// Blocks may run in any order or at once, so one may not touch what another wrote, unless the writer then
// fenced and signalled by an atomic or volatile store, and this block has read such a signal.
// Within a block, a barrier must come between one thread's write and another's access.
class GlobalChecker {
 public:
  explicit GlobalChecker(const Block& block) : block_(block) {}
  void start_launch();
  void start_block();
  void fence() { ++fences_; }
  // `warp` is null for TMA, whose order within a block is not followed.
  void access(const Warp* warp, u32 pc, u32 flags, u32 thread, u64 address, u64 bytes, bool reads,
              bool writes, bool unchanged = false) {
    bool unwritten = last_place_ == kNoPage && address / kPage == last_page_ &&
                     (address + bytes - 1) / kPage == last_page_;
    if (writes || (flags & kStrong) || !unwritten)
      check(warp, pc, flags, thread, address, bytes, reads, writes, unchanged);
  }

 private:
  static constexpr u64 kPage = 2048, kNoPage = ~0ull;
  struct Cell {
    u32 block, fences;  // the writer's place in `blocks_`, from 1
    u32 pc : 17, thread : 10, strong : 1;
    u32 epoch;  // of the writer's warp, or 0
  };
  struct Writer {
    u64 number;
    u32 published;  // writes that had fewer fences before them have been signalled
  };
  void check(const Warp*, u32 pc, u32 flags, u32 thread, u64 address, u64 bytes, bool reads, bool writes,
             bool unchanged);
  SIM_FAILS void report(u32 pc, u32 thread, u64 address, bool writes, Cell earlier) const;

  const Block& block_;
  Shadow<Cell> shadow_;
  std::unordered_map<u64, u64> pages_;  // to addresses in the shadow
  u64 last_page_, last_place_;
  std::vector<Writer> blocks_;
  u32 fences_;
  bool acquired_;
};

bool is_wgmma(const Instr& in);
void check_wgmma_registers(Warp& warp, const Instr& in);

}  // namespace sim
