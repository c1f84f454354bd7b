//===- Cpu.h - What the CPU's emitters share --------------------*- C++ -*-===//

#ifndef MOD_LIB_CODEGEN_CPU_CPU_H
#define MOD_LIB_CODEGEN_CPU_CPU_H

#include "../Common/RegionVectorizer.h"

namespace mod::codegen::cpu {

/// A tile of accumulators that nearly fills the vector registers.
struct TileShape {
  int64_t rows, vectors;
};

struct Isa {
  bool isWide() const { return lanes == 16; }
  /// Attention's tiles of 64 queries need a power of two.
  TileShape getAttentionTile() const { return {6, isWide() ? 4 : 2}; }

  /// Floats in a vector.
  int64_t lanes;
  /// Whether it has the dot products of bytes, and of bf16.
  bool hasVnni = false, hasBf16 = false;
};

/// Matmul's inner loop takes this many steps at a time.
inline constexpr int64_t depthUnroll = 4;

/// The body of a function that a kernel is being emitted into.
class Function : public RegionVectorizer {
public:
  Function(Emitter &e, const Isa &isa, mlir::func::FuncOp kernel,
           ArrayRef<Val> arguments, Val scratch = {})
      : RegionVectorizer(e, kernel, arguments), isa(isa), scratch(scratch) {}

  /// Sets aside aligned memory of this thread's. Only the last may be of a
  /// size that is not constant.
  Memory allocate(mlir::Type element, const Dim &count);
  Memory allocateFloats(const Dim &count) {
    return allocate(e.getF32Type(), count);
  }

  /// A vector of `region`, with zeros in the lanes that a `mask` leaves out.
  Val load(mlir::Region &region, ArrayRef<Lanes> index, Val mask);
  /// Copies `count` elements of `region`, whose last argument counts from
  /// `start`, and fills the last vector with zeros.
  void copyRow(mlir::Region &region, SmallVector<Lanes> leading, Val start,
               Val count, Memory to);

  /// Into L2.
  void prefetch(Memory memory, int64_t count = 1);
  /// Calls an x86 intrinsic whose result is like `like`. `needed` is its
  /// extension, if it has one.
  Val call(StringRef needed, StringRef name, Val like, ArrayRef<Val> operands);

  using RegionVectorizer::e;
  const Isa &isa;
  Dim scratchBytes;
  /// The instructions that it has used beyond those of its architecture, if
  /// any.
  StringRef extension;

private:
  Val emit(kernel::ReduceOp op) override;
  void emit(kernel::SweepOp op) override;

  Val scratch;
};

/// One kind of kernel, as work items that threads take in ranges.
class Kernel {
public:
  virtual ~Kernel() = default;
  virtual Val countItems(Function &f) = 0;
  /// Emits the items in [begin, end), and returns the work that they did.
  virtual Val run(Function &f, Val begin, Val end) = 0;

  /// As in `#kernel.cpu`.
  Dim serialItems = 1, grain = 1;
};

std::unique_ptr<Kernel> createKernel(kernel::RowsOp op);
/// `inBf16` rounds the operands that are not packed, and needs `Isa::hasBf16`.
std::unique_ptr<Kernel> createKernel(kernel::MatMulOp op, const Isa &isa,
                                     bool inBf16);
std::unique_ptr<Kernel> createKernel(kernel::OuterOp op, const Isa &isa,
                                     bool inBf16);
std::unique_ptr<Kernel> createKernel(kernel::AttentionOp op, const Isa &isa,
                                     bool inBf16);
std::unique_ptr<Kernel> createKernel(kernel::AttentionBackwardOp op,
                                     const Isa &isa);
std::unique_ptr<Kernel> createKernel(kernel::AttentionStepOp op);
std::unique_ptr<Kernel> createKernel(kernel::SelectOp op);

/// Rows of vectors in registers.
class Tile {
public:
  Tile(TileShape shape, Vals values)
      : shape(shape), values(std::move(values)) {}
  static Tile zeros(Function &f, TileShape shape);
  static Tile load(Function &f, TileShape shape, Memory from, int64_t stride);
  void store(Memory to, int64_t stride) const;

  /// Adds the outer product of a column of scalars, `stride` apart, and a row.
  void addProduct(Memory column, int64_t stride, Memory row);
  /// The same, by `step`, which takes a broadcast scalar, a vector and a sum.
  void addProduct(Memory column, int64_t stride, ArrayRef<Val> row,
                  function_ref<Val(Val, Val, Val)> step);
  /// Multiplies every row by `factors`.
  void scale(ArrayRef<Val> factors);
  /// Transposes a square of one vector per row.
  void transpose();

  TileShape shape;
  Vals values;
};

/// The same bits, as a vector of `element`.
Val reinterpret(Val vector, mlir::Type element);

/// Transposes a matrix whose sides are multiples of the vector's.
void transpose(Function &f, Memory from, int64_t rows, int64_t columns,
               Memory to);

} // namespace mod::codegen::cpu

#endif // MOD_LIB_CODEGEN_CPU_CPU_H
