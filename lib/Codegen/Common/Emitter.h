//===- Emitter.h - Loops, vectors and memory, as typed helpers --*- C++ -*-===//

#ifndef MOD_LIB_CODEGEN_COMMON_EMITTER_H
#define MOD_LIB_CODEGEN_COMMON_EMITTER_H

#include "mod/Dialect/Kernel/KernelOps.h"
#include "mod/Dialect/Kernel/Val.h"

namespace mod::codegen {

using kernel::Term;
using kernel::Val;
using Vals = SmallVector<Val>;

class Emitter : public mlir::ImplicitLocOpBuilder {
public:
  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;

  Val wrap(mlir::Value value) { return {this, value}; }
  /// An i64, unless `term` is a Val already.
  Val integer(const Term &term) {
    return term.val ? term.val : kernel::makeInteger(*this, term.integer);
  }
  Val real(double value, int64_t lanes = 0);
  /// 0, 1, 2, ... as i64.
  Val iota(int64_t lanes);
  /// A mask of the first `count` lanes, for any count.
  Val firstLanes(Val count, int64_t lanes);

  /// Runs `body` on begin, begin + step, ... below end, carrying values along.
  Vals loop(const Term &begin, const Term &end, const Term &step,
            ArrayRef<Val> initial, function_ref<Vals(Val, Vals)> body);
  void loop(const Term &begin, const Term &end, const Term &step,
            function_ref<void(Val)> body);
  Vals loopWhile(ArrayRef<Val> initial, function_ref<Val(Vals)> condition,
                 function_ref<Vals(Vals)> body);
  /// Covers [0, extent) with vectors. Only a last, partial one gets a mask.
  Vals loopVectors(Val extent, int64_t lanes, ArrayRef<Val> initial,
                   function_ref<Vals(Val start, Val mask, Vals)> body);
  void loopVectors(Val extent, int64_t lanes,
                   function_ref<void(Val start, Val mask)> body);

  void when(Val condition, function_ref<void()> body);
  /// What `body` gives if `condition` holds, and else `otherwise`.
  Vals when(Val condition, ArrayRef<Val> otherwise, function_ref<Vals()> body);

  /// What a reduction starts from, and its step.
  Val getIdentity(nn::Reduction kind, mlir::Type element);
  static Val combine(nn::Reduction kind, Val a, Val b);

private:
  Vals wrap(mlir::ValueRange values);
};

Val multiplyAdd(Val a, Val b, Val c);
/// Lane i of the result is lane `order[i]` of `a` followed by `b`.
Val pickLanes(Val a, Val b, ArrayRef<int64_t> order);
/// Combines the lanes of `vector`, whose number is a power of two.
Val reduceLanes(nn::Reduction kind, Val vector);

/// A pointer to elements of one type. Offsets count elements.
struct Memory {
  Val pointer;
  mlir::Type element;
  /// Nothing writes it during the kernel, so loads may be hoisted.
  bool isConstant = false;
  /// Bytes that are known to divide the address. Adding an offset forgets it.
  int64_t alignment = 1;
  /// Each load happens, and where it is written.
  bool isVolatile = false;

  Memory operator+(const Term &offset) const;
  Memory as(mlir::Type other) const { return {pointer, other, isConstant}; }
  Memory alignedTo(int64_t bytes) const {
    return {pointer, element, isConstant, bytes};
  }
  int64_t getElementBytes() const {
    return element.getIntOrFloatBitWidth() / 8;
  }
  /// Lanes that a mask leaves out touch no memory, and load as 0.
  Val load(int64_t lanes = 0, Val mask = {}) const;
  void store(Val value, Val mask = {}) const;
  Val gather(Val offsets, Val mask) const;
  void scatter(Val value, Val offsets, Val mask) const;
};

inline Memory select(Val condition, Memory a, Memory b) {
  return {select(condition, a.pointer, b.pointer), a.element};
}

} // namespace mod::codegen

#endif // MOD_LIB_CODEGEN_COMMON_EMITTER_H
