//===- CapacityTest.cpp - Exact shares of the tokens ----------------------===//

#include "mod/Dialect/Mod/ModOps.h"

#include <gtest/gtest.h>
#include <random>

using namespace mod;

TEST(Capacity, KeepsItsSpelling) {
  for (const char *text : {"1", "0.29", "0.125", "1/3"})
    EXPECT_EQ(Capacity::parse(text).str(), text);
  EXPECT_EQ(Capacity::parse(".50").str(), "0.5");
  EXPECT_EQ(Capacity::parse("5e-2").str(), "0.05");
}

TEST(Capacity, RefusesOthers) {
  for (const char *text :
       {"", "0", "1.01", "-0.5", "nan", "1/0", "0.5x", "1e1", "50%"})
    EXPECT_THROW(Capacity::parse(text), Error) << text;
}

TEST(Capacity, LongDecimalsGiveExactCounts) {
  constexpr int64_t scale = 100'000'000'000'000'000;
  std::mt19937_64 random(1); // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 1000; ++trial) {
    // Just beside a simple fraction, where rounding would show.
    int64_t parts = 2 + int64_t(random() % 50),
            digits = scale / parts + int64_t(random() % 3) - 1;
    Capacity capacity =
        Capacity::parse("0." + std::to_string(scale + digits).substr(1));
    int64_t n = parts * int64_t(random() % 1'000'000);
    ASSERT_EQ(n * capacity.numerator / capacity.denominator,
              int64_t(__int128(n) * digits / scale));
  }
}
