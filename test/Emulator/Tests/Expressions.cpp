// Scalar and vector expressions that are compiled twice: by LLVM's NVPTX back
// end for the emulator, and for the host to give the expected values.

#include "Expressions.h"

namespace {

using Half = _Float16;
template <typename T, int N>
using Vector [[gnu::vector_size(sizeof(T) * N)]] = T;

/// Reinterprets the low bytes.
template <typename T>
[[gnu::always_inline]] inline T as(Word bits) {
  T value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

class Recorder {
public:
  explicit Recorder(Result *results) : next(results) {}

  template <typename T>
  [[gnu::always_inline]] void operator()(T value,
                                         Word line = __builtin_LINE()) {
    Word bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    // NaNs differ in their payloads.
    if constexpr (__is_floating_point(T))
      bits = value != value ? ~Word{0} : bits;
    *next++ = {bits, line};
  }

private:
  Result *next;
};

/// Arithmetic that may wrap is done in `Word`.
template <typename T>
[[gnu::always_inline]] inline void integers(Recorder &record, Word x, Word y,
                                            Word z) {
  constexpr unsigned bits = sizeof(T) * 8;
  T a = as<T>(x), b = as<T>(y), c = as<T>(z);
  record(as<T>(x + y));
  record(as<T>(x - y));
  record(as<T>(x * y + z));
  record(as<T>((x & y) | (~x ^ z)));
  record(as<T>(x << y % bits));
  record(static_cast<T>(a >> y % bits));
  record(static_cast<T>(a >> 3 & 15));
  record(a < b ? a : b);
  record(a > c ? a : c);
  record(a < 0 ? as<T>(-x) : a);
  record((a <= b) != (b >= c) ? x : y);
  record(static_cast<T>(a / 7));
  record(static_cast<T>(a % 10));
  record(static_cast<Word>(a) * static_cast<Word>(b));
  record(static_cast<T>(static_cast<unsigned __int128>(a) *
                            static_cast<unsigned __int128>(b) >>
                        bits));
  record(static_cast<float>(a));
  record(static_cast<double>(a));
  record(static_cast<Half>(static_cast<short>(a)));
  if (b != 0 && b != static_cast<T>(-1)) {
    record(static_cast<T>(a / b));
    record(static_cast<T>(c % b));
  }
}

template <typename T>
[[gnu::always_inline]] inline void floats(Recorder &record, T a, T b) {
  record(static_cast<T>(a + b));
  record(static_cast<T>(a - b));
  record(static_cast<T>(a * b));
  record(static_cast<T>(a / b));
  record(-a);
  record(__builtin_elementwise_abs(a));
  record(__builtin_elementwise_copysign(a, b));
  record(__builtin_elementwise_sqrt(a));
  record(__builtin_elementwise_floor(a));
  record(__builtin_elementwise_ceil(a));
  record(__builtin_elementwise_trunc(a));
  record(__builtin_elementwise_rint(a));
  record(__builtin_elementwise_round(a));
  record(a < b ? a : b);
  record((a == b) + 2 * !(a >= b) + 4 * (a != a));
  record(static_cast<float>(a));
  record(static_cast<double>(a));
  record(static_cast<Half>(a));
  if (a == a && b == b && a != 0) {
    record(__builtin_elementwise_minimum(a, b));
    record(__builtin_elementwise_maxnum(a, b));
  }
  if (a > -30000 && a < 30000) {
    record(static_cast<short>(a));
    record(static_cast<long long>(a));
    record(static_cast<unsigned>(__builtin_elementwise_abs(a)));
  }
}

template <typename V>
[[gnu::always_inline]] inline void vectors(Recorder &record, Word x, Word y) {
  V a = as<V>(x), b = as<V>(y);
  record(a + b);
  record(a * b);
  record(a < b);
  record(__builtin_shufflevector(a, b, 3, 4, 1, 6));
}

[[gnu::always_inline]] inline void bitTricks(Recorder &record, Word x, Word y) {
  auto a = as<unsigned>(x), b = as<unsigned>(y);
  record(__builtin_popcountll(x));
  record(__builtin_clzg(a, 32));
  record(__builtin_ctzg(x, 64));
  record(__builtin_bitreverse32(a));
  record(__builtin_bswap64(x));
  record(__builtin_rotateleft32(a, b));
  record(__builtin_rotateright64(x, y));
  record(__builtin_elementwise_add_sat(a, b));
}

/// Needs local memory, a constant table and loops that diverge.
[[gnu::always_inline]] inline void memory(Recorder &record, Word x, Word y) {
  static constexpr short table[] = {3, -1, 4, -1, 5, -9, 2, 6};
  signed char counts[8] = {};
  for (; x; x >>= 3) {
    if (x % 8 == y % 16)
      break;
    counts[x % 8] = static_cast<signed char>(counts[x % 8] + table[x / 8 % 8]);
  }
  record(static_cast<long long>(counts[y / 16 % 8]));
}

} // namespace

[[gnu::always_inline]] inline static void evaluateAll(const Word *inputs,
                                                      Result *results) {
  Recorder record(results);
  Word x = inputs[0], y = inputs[1], z = inputs[2];
  integers<signed char>(record, x, y, z);
  integers<unsigned char>(record, x, y, z);
  integers<short>(record, x, y, z);
  integers<unsigned short>(record, x, y, z);
  integers<int>(record, x, y, z);
  integers<unsigned>(record, x, y, z);
  integers<long long>(record, x, y, z);
  integers<Word>(record, x, y, z);
  floats(record, as<Half>(x), as<Half>(y));
  floats(record, as<float>(x), as<float>(y));
  floats(record, as<double>(x), as<double>(y));
  record(__builtin_fmaf(as<float>(x), as<float>(y), as<float>(z)));
  record(__builtin_fma(as<double>(x), as<double>(y), as<double>(z)));
  vectors<Vector<unsigned char, 4>>(record, x, y);
  vectors<Vector<unsigned short, 4>>(record, x, y);
  constexpr Word finite = 0xBFFFBFFFBFFFBFFF;
  vectors<Vector<Half, 4>>(record, x & finite, y & finite);
  bitTricks(record, x, y);
  memory(record, x, y);
}

#ifdef __NVPTX__
extern "C"
    [[clang::nvptx_kernel]] void test(const Word *inputs, Result *results) {
  int index = __nvvm_read_ptx_sreg_ctaid_x() * __nvvm_read_ptx_sreg_ntid_x() +
              __nvvm_read_ptx_sreg_tid_x();
  evaluateAll(inputs + index, results + index * maxResults);
}
#else
void evaluate(const Word *inputs, Result *results) {
  evaluateAll(inputs, results);
}
#endif
