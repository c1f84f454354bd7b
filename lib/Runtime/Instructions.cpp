//===- Instructions.cpp - What this processor can run ---------------------===//

#include "Instructions.h"

#include "Failure.h"

#include <cpuid.h>
#include <cstdlib>
#include <string_view>

static bool hasAll(unsigned word, unsigned bits) {
  return (word & bits) == bits;
}

std::vector<std::string> mod::runtime::findInstructions() {
  const char *given = std::getenv("MOD_CPU");
  std::string_view limit = given ? given : "";
  if (!limit.empty() && limit != "avx2" && limit != "avx512")
    fail(MOD_INVALID_ARGUMENT, "MOD_CPU: expected avx2 or avx512, got '", limit,
         "'");

  unsigned a = 0, b = 0, c = 0, d = 0, savedState = 0, unused = 0;
  if (!__get_cpuid(1, &a, &b, &c, &d) ||
      !hasAll(c, bit_OSXSAVE | bit_FMA | bit_F16C))
    return {};
  asm("xgetbv" : "=a"(savedState), "=d"(d) : "c"(0));
  constexpr unsigned ymmState = 0x06, zmmState = 0xe6;
  if (!hasAll(savedState, ymmState) ||
      !__get_cpuid_count(7, 0, &a, &b, &c, &d) ||
      !hasAll(b, bit_AVX2 | bit_BMI2))
    return {};
  if (a)
    __get_cpuid_count(7, 1, &a, &unused, &unused, &unused);
  bool isWide = limit != "avx2" && hasAll(savedState, zmmState) &&
                hasAll(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512CD |
                              bit_AVX512BW | bit_AVX512VL);

  std::vector<std::string> found = {"avx2"};
  if (isWide)
    found.emplace_back("avx512");
  if (!limit.empty())
    return found;
  if (hasAll(a, bit_AVXVNNI))
    found.emplace_back("avxvnni");
  if (isWide && hasAll(c, bit_AVX512VNNI))
    found.emplace_back("avx512vnni");
  if (isWide && hasAll(a, bit_AVX512BF16))
    found.emplace_back("avx512bf16");
  return found;
}
