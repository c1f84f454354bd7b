//===- DimTest.cpp - The algebra of sizes and indices ---------------------===//

#include "mod/Support/Dim.h"

#include <gtest/gtest.h>
#include <random>

using namespace mod;

namespace {
const Dim b = Dim::symbol("b"), s = Dim::symbol("s");
const Dim i = Dim::variable("i", b), j = Dim::variable("j", s);

TEST(Dim, IsCanonical) {
  EXPECT_EQ((b + s) * (b - s), b * b - s * s);
  EXPECT_EQ((s * 2 * b - s + 1).str(), "2*b*s - s + 1");
  EXPECT_EQ(floorDiv((b + s) * b * 4, b + s), b * 4);
  EXPECT_EQ(floorDiv(s - 8, 8) + 1, floorDiv(s, 8));
  EXPECT_FALSE((b * s + 1).divideExactly(s));
}

TEST(Dim, ReshapesCancel) {
  Dim k = Dim::variable("k", 64), flat = Dim::variable("flat", b * s * 64);
  EXPECT_EQ(delinearize(linearize({i, j, k}, {b, s, 64}), {b, s, 64}),
            (Index{i, j, k}));
  EXPECT_EQ(linearize(delinearize(flat, {b, s, 4, 16}), {b, s, 4, 16}), flat);
}

/// A random expression, and its value.
struct Sample {
  Dim dim;
  int64_t value;
};

Sample draw(std::mt19937 &random, ArrayRef<Sample> leaves, int depth) {
  if (depth == 0) {
    int64_t constant = int64_t(random() % 13) - 4;
    return random() % 3 ? leaves[random() % leaves.size()]
                        : Sample{constant, constant};
  }
  Sample x = draw(random, leaves, depth - 1),
         y = draw(random, leaves, int(random() % depth));
  int64_t constant = 1 + int64_t(random() % 8);
  Sample by = random() % 2 ? leaves[random() % 2] : Sample{constant, constant};
  int64_t quotient = x.value / by.value - (x.value % by.value < 0);
  Sample choices[] = {{x.dim + y.dim, x.value + y.value},
                      {x.dim - y.dim, x.value - y.value},
                      {x.dim * y.dim, x.value * y.value},
                      {floorDiv(x.dim, by.dim), quotient},
                      {floorMod(x.dim, by.dim), x.value - quotient * by.value},
                      {min(x.dim, y.dim), std::min(x.value, y.value)},
                      {max(x.dim, y.dim), std::max(x.value, y.value)}};
  return choices[random() % std::size(choices)];
}

TEST(Dim, SimplificationsAndProofsAreSound) {
  std::mt19937 random(1); // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 10000; ++trial) {
    int64_t batch = 1 + int64_t(random() % 5),
            length = 1 + int64_t(random() % 9);
    Sample leaves[] = {{b, batch},
                       {s, length},
                       {i, int64_t(random() % batch)},
                       {j, int64_t(random() % length)}};
    Sample x = draw(random, leaves, 3), y = draw(random, leaves, 2);
    Dim value = x.dim.recombine().substitute([&](const Atom *symbol) {
      return Dim(std::ranges::find(leaves, Dim(symbol), &Sample::dim)->value);
    });
    ASSERT_EQ(value.getConstant(), x.value) << x.dim.str();
    ASSERT_TRUE(!x.dim.isAtMost(y.dim) || x.value <= y.value)
        << x.dim.str() << " <= " << y.dim.str();
  }
}
} // namespace
