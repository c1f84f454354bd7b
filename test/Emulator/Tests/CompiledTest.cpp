// Runs what LLVM makes of Expressions.cpp, and compares it with the host.

#include "Expressions.h"
#include "Harness.h"

#include <bit>
#include <cmath>
#include <fstream>
#include <random>

namespace {

using Compiled = Harness;

/// Random bits, small numbers of each type, and the edges of each type.
Word draw(std::mt19937_64 &random) {
  constexpr Word edges[] = {
      0,      1,          ~Word{0},   0x80,       0x8000,
      0x7C00, 0x80000000, 0x7F800000, 0x7F7FFFFF, Word{1} << 63};
  double small = std::ldexp(static_cast<double>(random() % 8192) - 4096,
                            -static_cast<int>(random() % 12));
  const Word choices[] = {random(),
                          random(),
                          random() >> random() % 64,
                          edges[random() % std::size(edges)],
                          std::bit_cast<Word>(small),
                          std::bit_cast<uint32_t>(static_cast<float>(small))};
  return choices[random() % std::size(choices)];
}

TEST_F(Compiled, ExpressionsMatchTheHost) {
  std::string ptx;
  std::getline(std::ifstream(EXPRESSIONS_PTX), ptx, '\0');
  ASSERT_TRUE(passes(load(ptx)));

  constexpr Shape shape = {64, 128};
  constexpr size_t threads = size_t{shape.blocks} * shape.threads;
  std::mt19937_64 random(1); // NOLINT(bugprone-random-generator-seed)
  std::vector<Word> inputs(threads + 2);
  for (Word &input : inputs)
    input = draw(random);
  std::vector<Result> got(threads * maxResults);
  size_t inputBytes = inputs.size() * sizeof(Word),
         resultBytes = got.size() * sizeof(Result);
  ASSERT_EQ(cuMemAlloc_v2(&in, inputBytes), CUDA_SUCCESS);
  ASSERT_EQ(cuMemAlloc_v2(&out, resultBytes), CUDA_SUCCESS);
  ASSERT_EQ(cuMemcpyHtoD_v2(in, inputs.data(), inputBytes), CUDA_SUCCESS);
  ASSERT_TRUE(passes(launch(shape)));
  ASSERT_EQ(cuMemcpyDtoH_v2(got.data(), out, resultBytes), CUDA_SUCCESS);

  for (size_t thread = 0; thread < threads; ++thread) {
    Result expected[maxResults] = {};
    evaluate(&inputs[thread], expected);
    for (size_t i = 0; expected[i].line; ++i)
      ASSERT_EQ(got[thread * maxResults + i].bits, expected[i].bits)
          << "result " << i << ", line " << expected[i].line << ", of "
          << std::hex << inputs[thread] << ' ' << inputs[thread + 1] << ' '
          << inputs[thread + 2];
  }
}

} // namespace
