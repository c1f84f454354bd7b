// The interface of Expressions.cpp. It includes nothing, as it is also compiled
// for the GPU.

#ifndef MOD_EMULATOR_TESTS_EXPRESSIONS_H
#define MOD_EMULATOR_TESTS_EXPRESSIONS_H

using Word = unsigned long long;

struct Result {
  Word bits;
  /// The expression's line in Expressions.cpp.
  Word line;
};

constexpr Word maxResults = 300;

/// Evaluates every expression on three inputs.
void evaluate(const Word *inputs, Result *results);

#endif // MOD_EMULATOR_TESTS_EXPRESSIONS_H
