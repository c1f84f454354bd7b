//===- Program.h - What the compiler tells the runtime ----------*- C++ -*-===//
//
// A library holds its own copy of the runtime, so only the C API has to stay
// compatible. Each struct lists its fields once, for both writing and reading.
//
//===----------------------------------------------------------------------===//

#ifndef MOD_RUNTIME_PROGRAM_H
#define MOD_RUNTIME_PROGRAM_H

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace mod::runtime {

/// The low bits of a status word, which hold the index that was out of range.
inline constexpr int faultIndexBits = 48;

/// A position in Entry::sizes.
using SizeId = int64_t;

/// One step in computing sizes. Its operands are earlier steps.
struct Size {
  /// A Constant is `a`. An Input is axis `b` of input `a`.
  enum Op : uint8_t { Constant, Input, Add, Mul, FloorDiv, Mod, Min, Max };
  Op op;
  int64_t a, b;
  auto fields() { return std::tie(op, a, b); }
};

/// A size, and how to write it in a message.
struct NamedSize {
  SizeId size;
  std::string text;
  auto fields() { return std::tie(size, text); }
};

struct Tensor {
  std::string name;
  int64_t dtype;
  std::vector<NamedSize> shape;
  /// What an input is for, as `--mod-describe` names it. It may be empty.
  std::string role;
  auto fields() { return std::tie(name, dtype, shape, role); }
};

struct Argument {
  /// `value` is a SizeId for a Size and for an offset into the Workspace, an
  /// offset for a Weight, and a position for an Input or an Output.
  enum Kind : uint8_t { Size, Workspace, Weight, Input, Output, Status };
  Kind kind;
  int64_t value;
  auto fields() { return std::tie(kind, value); }
};

/// A tensor of halves within a launch's `argument`, as `#kernel.map` has it.
struct TensorMap {
  int64_t argument;
  SizeId offset;
  std::vector<SizeId> sizes, strides, box;
  auto fields() { return std::tie(argument, offset, sizes, strides, box); }
};

/// One way to launch a kernel on a GPU, as `#kernel.gpu` has it.
struct GpuVariant {
  SizeId blocks, expectedTiles, tileCycles;
  int64_t threads, sharedBytes, resident, scratchBytes;
  std::vector<TensorMap> maps;
  auto fields() {
    return std::tie(blocks, expectedTiles, tileCycles, threads, sharedBytes,
                    resident, scratchBytes, maps);
  }
};

/// How threads share a CPU's launch, as `#kernel.cpu` has it.
struct CpuShares {
  SizeId serialItems, grain, scratchBytes;
  auto fields() { return std::tie(serialItems, grain, scratchBytes); }
};

struct Launch {
  int64_t kernel;
  /// The ONNX node that it computes.
  std::string label;
  std::vector<Argument> arguments;
  /// How to launch each variant, on a CPU or on a GPU.
  std::vector<CpuShares> shares;
  std::vector<GpuVariant> variants;
  auto fields() { return std::tie(kernel, label, arguments, shares, variants); }
};

/// One function of a library.
struct Entry {
  std::string name;
  std::vector<Size> sizes;
  std::vector<Tensor> inputs, outputs;
  /// Sizes that must not be negative.
  std::vector<NamedSize> assumptions;
  /// Bytes of workspace, and how many of the first must be 0 as a run begins.
  SizeId workspace = 0, zeroed = 0;
  std::vector<Launch> launches;
  /// The boolean input that makes this entry run instead of the one before it.
  int64_t condition = -1;
  auto fields() {
    return std::tie(name, sizes, inputs, outputs, assumptions, workspace,
                    zeroed, launches, condition);
  }
};

/// The base of a cache counts this many of its elements.
inline constexpr int64_t cacheUnit = 64;

/// What the entries `prefill` and `step` keep between runs. They are a
/// program's last two, and take the ports that `--mod-decode` describes.
struct Decoding {
  struct Cache {
    /// The elements for a token, and the router that picks them, or -1.
    int64_t width, router;
    /// How many of the last tokens a query sees, its own included; 0 is all.
    int64_t window;
    auto fields() { return std::tie(width, router, window); }
  };
  /// Cross-attention's, which the program's second entry fills.
  struct SourceCache {
    /// Its rows are a size of that entry.
    SizeId rows;
    int64_t width;
    auto fields() { return std::tie(rows, width); }
  };
  /// Empty if the library does not decode.
  std::vector<Cache> caches;
  std::vector<SourceCache> sourceCaches;
  /// The places of that entry's first inputs among the model's.
  std::vector<int64_t> sources;
  std::vector<std::string> routers;
  int64_t mostTokens = 0;
  /// Whether each sequence must be given its own length, and no greater.
  /// That goes for its source's too.
  bool readsLength = false;
  /// Whether they also take a Draw for each sequence, or none, and give tokens.
  bool samples = false;
  auto fields() {
    return std::tie(caches, sourceCaches, sources, routers, mostTokens,
                    readsLength, samples);
  }
};

/// How to choose one token. It begins a row of `width` doubles, and is followed
/// by the tokens that are penalised, each once, and then those suppressed.
struct Draw {
  /// What stands for the token if a logit is NaN, and if all are -inf.
  static constexpr int64_t undefined = -1, impossible = -2;
  static constexpr int64_t words = 9;
  double width, temperature, topK, topP, minP;
  /// In [0, 1).
  double number;
  double penalty, penalizedCount, suppressedCount;
};

/// The value of an input that a caller may leave out.
struct Default {
  std::string name;
  int64_t dtype;
  std::vector<int64_t> shape;
  std::vector<char> bytes;
  auto fields() { return std::tie(name, dtype, shape, bytes); }
};

struct Program {
  /// The least that it runs on: avx2, avx512, or a GPU architecture such as
  /// sm_80.
  std::string target;
  /// What to say after "index N", by the check that a status word names.
  std::vector<std::string> checks;
  int64_t weightsHash = 0, weightsBytes = 0;
  std::vector<std::string> kernels;
  /// What a CPU must have for each kernel's variants, from the fastest on.
  std::vector<std::vector<std::string>> needs;
  /// A GPU's code, in the order to try loading it.
  std::vector<std::string> images;
  std::vector<Entry> entries;
  Decoding decoding;
  std::vector<Default> defaults;
  auto fields() {
    return std::tie(target, checks, weightsHash, weightsBytes, kernels, needs,
                    images, entries, decoding, defaults);
  }
};

/// The first page of F.so.weights. Offsets count from the start of the file.
struct WeightsHeader {
  static constexpr int64_t size = 4096;
  char magic[8] = {'m', 'o', 'd', '-', 'm', 'l', 'i', 'r'};
  int64_t version = 1;
  /// The hash tells whose file this is, and the checksum whether it is intact.
  int64_t hash = 0;
  uint64_t checksum = 0;

  /// What `bytes` add to the checksum, at an offset that 8 divides. Zeros add
  /// nothing.
  static uint64_t sum(std::string_view bytes, uint64_t offset) {
    uint64_t total = 0;
    auto add = [&](size_t at, size_t count) {
      uint64_t word = 0, factor = (offset + at + 1) * 0x9e3779b97f4a7c15;
      std::memcpy(&word, bytes.data() + at, count);
      __uint128_t product = __uint128_t(word) * factor;
      total += uint64_t(product) ^ uint64_t(product >> 64);
    };
    size_t whole = bytes.size() / 8 * 8;
    for (size_t at = 0; at < whole; at += 8)
      add(at, 8);
    if (whole < bytes.size())
      add(whole, bytes.size() - whole);
    return total;
  }
};

/// A variant of a CPU kernel. Every argument is a 64-bit size or address.
struct CpuKernel {
  int64_t (*countItems)(const int64_t *arguments);
  /// Does the items in [begin, end), and returns its multiply-adds, or the rows
  /// that it took if it is not a product. The thread's first range of a launch
  /// finds a 0 in the first word of `scratch`.
  int64_t (*run)(const int64_t *arguments, int64_t begin, int64_t end,
                 void *scratch);
};

/// A GPU kernel has variants, from the largest tiles to the smallest, which all
/// give the same results. Every argument is a 64-bit size or address.
struct GpuKernel {
  /// Bytes that must divide the address of every buffer.
  static constexpr int64_t alignment = 16;

  static std::string getEntry(std::string_view kernel, size_t variant) {
    return std::string(kernel) + "_v" + std::to_string(variant);
  }
};

/// What mod_get_program returns. A process that links several libraries runs
/// them all on the first one's runtime, so that checks the version of the rest.
struct Library {
  static constexpr int64_t currentVersion = 9;
  int64_t version;
  /// A serialised Program.
  const char *program;
  /// Each kernel's variants in turn.
  const CpuKernel *kernels;
};

template <typename T>
void serialize(T &value, std::string &bytes) {
  if constexpr (std::is_scalar_v<T>) {
    bytes.append(reinterpret_cast<const char *>(&value), sizeof value);
  } else if constexpr (requires { value.fields(); }) {
    std::apply([&](auto &...field) { (serialize(field, bytes), ...); },
               value.fields());
  } else {
    size_t count = value.size();
    serialize(count, bytes);
    for (auto &element : value)
      serialize(element, bytes);
  }
}

/// Reads what `serialize` wrote, and advances `bytes`.
template <typename T>
void deserialize(T &value, const char *&bytes) {
  if constexpr (std::is_scalar_v<T>) {
    std::memcpy(&value, bytes, sizeof value);
    bytes += sizeof value;
  } else if constexpr (requires { value.fields(); }) {
    std::apply([&](auto &...field) { (deserialize(field, bytes), ...); },
               value.fields());
  } else {
    size_t count = 0;
    deserialize(count, bytes);
    value.resize(count);
    for (auto &element : value)
      deserialize(element, bytes);
  }
}

} // namespace mod::runtime

#endif // MOD_RUNTIME_PROGRAM_H
