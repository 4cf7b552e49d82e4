// ld, st, ldmatrix, stmatrix and movmatrix.
#include "hazards.hpp"
#include "memory.hpp"
#include "table.hpp"

namespace sim {
namespace {

void record_load(const Warp& warp, const Instr& in, const Places& at, u32 bytes) {
  record_global(warp, in, at.global, at.address, bytes, true, false);
  if (!at.shared) return;
  warp.block->shared_checker->read(warp, in, at.shared, at.address, bytes);
  count_bank_conflicts(warp, in, at.shared, at.address, bytes);
}

void record_store(Warp& warp, const Instr& in, const Places& at, u32 bytes, u32 unchanged) {
  fill_lanes(warp.last_store, in.pc + 1, at.global | at.shared);
  record_global(warp, in, at.global, at.address, bytes, false, true, unchanged);
  if (!at.shared) return;
  warp.block->shared_checker->write(warp, in, at.shared, at.address, bytes, kWrite, unchanged);
  count_bank_conflicts(warp, in, at.shared, at.address, bytes);
}

template <class T>
bool load(Warp& warp, const Instr& in, u32 lanes) {
  Places at;
  const u32 bytes = sizeof(T) * in.writes;
  read_addresses(warp, in, 0, in.writes, at.address);
  if (in.flags & kParam)  // a parameter's address is generic, unless it has been through a 32-bit register
    for (u64& address : at.address) address |= address >> 32 ? 0 : kParamWindow;
  locate(warp, in, in.flags & (kGlobal | kShared | kLocal), lanes, bytes, false, at);
  if (warp.block->checking()) record_load(warp, in, at, bytes);
  for (u32 i = 0; i < in.writes; ++i) {
    auto* to = warp.reg<typename Lane<T>::Stored>(in.operand[i]);
    for (int lane : Lanes{lanes}) to[lane] = reinterpret_cast<const T*>(at.host[lane])[i];
  }
  return true;
}

// The arg is the vector's length.
template <class T>
bool store(Warp& warp, const Instr& in, u32 lanes) {
  Places at;
  const u32 bytes = sizeof(T) * in.arg;
  read_addresses(warp, in, 0, 0, at.address);
  locate(warp, in, in.flags & (kGlobal | kShared | kLocal), lanes, bytes, true, at);
  u32 changed = 0;
  for (u32 i = 0; i < in.arg; ++i) {
    const auto* from = warp.reg<typename Lane<T>::Stored>(in.operand[1 + i]);
    for (int lane : Lanes{lanes}) {
      T& to = reinterpret_cast<T*>(at.host[lane])[i];
      changed |= u32(to != T(from[lane])) << lane;
      to = from[lane];
    }
  }
  if (warp.block->checking()) record_store(warp, in, at, bytes, ~changed);
  return true;
}

// Lane 8 * m + r gives the address of row r of matrix m, whose rows are eight 16-bit values.
void locate_rows(const Warp& warp, const Instr& in, int operand, bool writes, Places& at) {
  u32 lanes = u32((1ull << 8 * in.arg) - 1);
  if (warp.alive != kAllLanes)
    fail("divergent barrier", in.pc, "it needs a whole warp, and has only %s",
         describe_threads(warp, warp.alive).c_str());
  read_addresses(warp, in, 0, operand, at.address);
  locate(warp, in, in.flags & kShared, lanes, 16, writes, at);
  if (at.shared != lanes) fail("out of bounds", in.pc, "a row's address is not in shared memory");
}

void transpose_8x8(const void* from, void* to) {
  u16 in[8][8], out[8][8];
  std::memcpy(in, from, sizeof in);
  for (int row = 0; row < 8; ++row)
    for (int column = 0; column < 8; ++column) out[column][row] = in[row][column];
  std::memcpy(to, out, sizeof out);
}

// Four lanes hold a row, so a register's 128 bytes are the matrix in row-major order.
bool load_matrices(Warp& warp, const Instr& in, u32) {
  Places at;
  locate_rows(warp, in, in.writes, false, at);
  if (warp.block->checking()) record_load(warp, in, at, 16);
  for (u32 matrix = 0; matrix < in.arg; ++matrix) {
    u8* to = warp.reg<u8>(in.operand[matrix]);
    for (int row = 0; row < 8; ++row) std::memcpy(to + 16 * row, at.host[8 * matrix + row], 16);
    if (in.flags & kTrans) transpose_8x8(to, to);
  }
  return true;
}

bool store_matrices(Warp& warp, const Instr& in, u32) {
  Places at;
  locate_rows(warp, in, 0, true, at);
  u32 unchanged = 0;
  for (u32 matrix = 0; matrix < in.arg; ++matrix) {
    u8 rows[8][16];
    std::memcpy(rows, warp.reg(in.operand[1 + matrix]), sizeof rows);
    if (in.flags & kTrans) transpose_8x8(rows, rows);
    for (int row = 0; row < 8; ++row) {
      unchanged |= u32(!std::memcmp(at.host[8 * matrix + row], rows[row], 16)) << (8 * matrix + row);
      std::memcpy(at.host[8 * matrix + row], rows[row], 16);
    }
  }
  if (warp.block->checking()) record_store(warp, in, at, 16, unchanged);
  return true;
}

bool move_matrix(Warp& warp, const Instr& in, u32) {
  transpose_8x8(warp.reg(in.operand[1]), warp.reg(in.operand[0]));
  return true;
}

template <class T>
void add_transfers(Table& t, const char* types, char written, char read) {
  constexpr const char* kModifiers =
      "global shared shared::cta shared::cluster local const param param::* weak volatile relaxed acquire "
      "release "
      "cta cluster gpu sys nc ca cg cs lu cv wb wt L1::* L2::*";
  t.for_types(types);
  for (u32 length = 1; length * sizeof(T) <= 16 && length <= 4; length *= 2) {
    std::string vector = length > 1 ? format(".v%u", length) : "";
    t.add(format("ld|ldu%s.$ %s", vector.c_str(), kModifiers), format("%c%u m l?", written, length),
          Kind::Effect, load<T>, length, 32);
    t.add(format("st%s.$ %s", vector.c_str(), kModifiers), format("m %c%u l?", read, length), Kind::Effect,
          store<std::make_unsigned_t<T>>, length, 32);
  }
}

}  // namespace

void add_load_store(Table& t) {
  add_transfers<u8>(t, "b8|u8", 'N', 'n');
  add_transfers<s8>(t, "s8", 'S', 'n');
  add_transfers<u16>(t, "b16|u16", 'N', 'n');
  add_transfers<s16>(t, "s16", 'S', 'n');
  add_transfers<u32>(t, "b32|u32", 'N', 'n');
  add_transfers<u32>(t, "s32", 'S', 'n');
  add_transfers<u32>(t, "f32", 'F', 'f');
  add_transfers<u64>(t, "b64|u64|s64", 'L', 'l');
  add_transfers<u64>(t, "f64", 'D', 'd');
  for (u32 count : {1, 2, 4}) {
    t.add(format("ldmatrix.sync.aligned.x%u.b16 m8n8 trans shared shared::cta", count),
          format("R%u m", count), Kind::Converged, load_matrices, count, 32);
    t.add(format("stmatrix.sync.aligned.x%u.b16 m8n8 trans shared shared::cta", count),
          format("m r%u", count), Kind::Converged, store_matrices, count, 32);
  }
  t.add("movmatrix.sync.aligned.m8n8.trans.b16", "R r", Kind::Converged, move_matrix);
}

}  // namespace sim
