// printf and assert. Their operands are the addresses of the call's arguments.
#include <cstdio>

#include "memory.hpp"
#include "table.hpp"

namespace sim {
namespace {

struct Caller {
  const Warp& warp;
  const Instr& in;
  int lane;

  template <class T>
  T take(u64& address) const {
    address += -address % sizeof(T) + sizeof(T);
    return *reinterpret_cast<T*>(any_bytes(warp, in, lane, address - sizeof(T), sizeof(T), sizeof(T), false));
  }
  u64 argument(int i) const {
    u64 address = warp.reg<u64>(in.operand[i])[lane];
    return take<u64>(address);
  }
  std::string text_at(u64 address) const {
    std::string text;
    for (char c; text.size() < 2048 && (c = take<char>(address));) text += c;
    return text;
  }

  // The host's printf only ever sees a conversion that was checked here. Any other is printed as it is.
  std::string convert(const std::string& spec, u64& values) const {
    size_t digits = spec.find_first_not_of("-+ #0123456789.", 1);
    std::string head = spec.substr(0, digits);
    char letter = spec.back();
    if (digits > 8 || spec.find_first_not_of("hlz", digits) != spec.size() - 1) return spec;
    if (std::strchr("fFeEgGaA", letter)) return format((head + letter).c_str(), take<double>(values));
    if (letter == 's') return format((head + 's').c_str(), text_at(take<u64>(values)).c_str());
    if (letter == 'p') return format("0x%llx", take<unsigned long long>(values));
    if (!std::strchr("diuoxXc", letter)) return letter == '%' ? "%" : spec;
    if (spec.find_first_of("lz") == spec.npos || letter == 'c')
      return format((head + letter).c_str(), take<s32>(values));
    return format((head + "ll" + letter).c_str(), take<long long>(values));
  }
};

bool print(Warp& warp, const Instr& in, u32 lanes) {
  for (int lane : Lanes{lanes}) {
    const Caller caller{warp, in, lane};
    std::string pattern = caller.text_at(caller.argument(0)), out;
    u64 values = caller.argument(1);
    for (size_t at = 0; at < pattern.size(); ++at) {
      size_t end =
          pattern[at] == '%' ? pattern.find_first_not_of("-+ #0123456789.hlz", at + 1) : pattern.npos;
      out += end == pattern.npos ? pattern.substr(at, 1)
                                 : caller.convert(pattern.substr(at, end + 1 - at), values);
      if (end != pattern.npos) at = end;
    }
    std::fputs(out.c_str(), stdout);
  }
  std::fflush(stdout);
  return true;
}

bool assertion_failed(Warp& warp, const Instr& in, u32 lanes) {
  const Caller caller{warp, in, first_lane(lanes)};
  throw Fault{
      "trap", in.pc,
      describe_threads(warp, lanes) + " failed an assertion: \t" + caller.text_at(caller.argument(0))};
}

}  // namespace

void add_system_calls(Table& t) {
  t.add("call.vprintf", "l l", Kind::Effect, print, 0, 60000);  // so that an endless loop prints little
  t.add("call.__assertfail", "l l l l l", Kind::Effect, assertion_failed);
}

}  // namespace sim
