//===- Capacity.cpp - Exact shares of the tokens --------------------------===//

#include "mod/Dialect/Mod/ModOps.h"

using namespace mod;

static constexpr int64_t largestDenominator = INT32_MAX;

/// The largest fraction with a small denominator that is not above `p / q`. It
/// gives the same floor(c * n) for every n up to that denominator.
static Capacity approximateFromBelow(int64_t p, int64_t q) {
  Capacity before{0, 1}, last{1, 0};
  for (bool below = true; q; below = !below) {
    int64_t steps = p / q;
    int64_t room =
        last.denominator
            ? (largestDenominator - before.denominator) / last.denominator
            : steps;
    int64_t taken = std::min(steps, room);
    Capacity next{before.numerator + taken * last.numerator,
                  before.denominator + taken * last.denominator};
    if (taken < steps)
      return below ? next : last;
    before = std::exchange(last, next);
    p = std::exchange(q, p % q);
  }
  return last;
}

Capacity Capacity::parse(StringRef text) {
  int64_t p = 0, q = 1;
  bool valid = false;
  if (text.contains('/')) {
    auto [top, bottom] = text.split('/');
    valid = llvm::to_integer(top, p, 10) && llvm::to_integer(bottom, q, 10);
  } else {
    auto [mantissa, power] = text.split('e');
    auto [whole, fraction] = mantissa.split('.');
    fraction = fraction.take_front(18);
    int exponent = 0;
    valid = llvm::to_integer(toText(whole, fraction), p, 10) &&
            (!text.contains('e') || llvm::to_integer(power, exponent, 10)) &&
            exponent <= int(fraction.size());
    for (int i = exponent; valid && i < int(fraction.size()); ++i)
      valid = !llvm::MulOverflow<int64_t>(q, 10, q);
  }
  require(valid && 0 < p && p <= q, "expected a capacity in (0, 1], got '",
          text, "'");
  Capacity capacity = approximateFromBelow(p, q);
  return capacity.numerator ? capacity : Capacity{1, largestDenominator};
}

std::string Capacity::str() const {
  constexpr int64_t billion = 1'000'000'000;
  if (denominator == 1)
    return "1";
  if (billion % denominator)
    return toText(numerator, "/", denominator);
  std::string digits = toText(billion + numerator * (billion / denominator));
  return toText("0.", StringRef(digits).drop_front().rtrim('0'));
}
