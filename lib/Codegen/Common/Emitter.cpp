//===- Emitter.cpp - Loops, vectors and memory, as typed helpers ----------===//

#include "Emitter.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace mod;
using namespace mod::codegen;
using nn::Reduction;

static SmallVector<Value> unwrap(ArrayRef<Val> values) {
  return {values.begin(), values.end()};
}

Vals Emitter::wrap(ValueRange values) {
  return llvm::map_to_vector(values, [&](Value value) { return wrap(value); });
}

//===----------------------------------------------------------------------===//
// Vectors
//===----------------------------------------------------------------------===//

Val Emitter::real(double value, int64_t lanes) {
  return kernel::makeConstant(*this, getF32Type(), value).broadcast(lanes);
}

Val Emitter::iota(int64_t lanes) {
  return wrap(arith::ConstantOp::create(
      *this, getI64VectorAttr(llvm::to_vector(llvm::seq(lanes)))));
}

Val Emitter::firstLanes(Val count, int64_t lanes) {
  Val bounded =
      minimum(maximum(count, 0), lanes).convert<arith::TruncIOp>(getI32Type());
  return iota(lanes).convert<arith::TruncIOp>(getI32Type()) < bounded;
}

Val Emitter::getIdentity(Reduction kind, Type element) {
  if (kind != Reduction::Min && kind != Reduction::Max)
    return kernel::makeConstant(*this, element, kind == Reduction::Product);
  if (element.isFloat())
    return kernel::makeConstant(*this, element,
                                kind == Reduction::Min ? HUGE_VAL : -HUGE_VAL);
  return integer(kind == Reduction::Min ? INT64_MAX : INT64_MIN);
}

Val Emitter::combine(Reduction kind, Val a, Val b) {
  if (kind == Reduction::Min || kind == Reduction::Max)
    return kind == Reduction::Min ? minimum(a, b) : maximum(a, b);
  return kind == Reduction::Product ? a * b : a + b;
}

Val codegen::multiplyAdd(Val a, Val b, Val c) {
  a = a.broadcast(c.getLanes());
  return a.apply<math::FmaOp>(b.broadcast(c.getLanes()), c);
}

Val codegen::pickLanes(Val a, Val b, ArrayRef<int64_t> order) {
  return {a.builder,
          vector::ShuffleOp::create(*a.builder, a.value, b.value, order)};
}

Val codegen::reduceLanes(Reduction kind, Val vector) {
  for (int64_t half = vector.getLanes() / 2; half; half /= 2) {
    Val low = pickLanes(vector, vector, llvm::to_vector(llvm::seq(half)));
    vector = Emitter::combine(
        kind, low,
        pickLanes(vector, vector, llvm::to_vector(llvm::seq(half, 2 * half))));
  }
  return {vector.builder,
          vector::ExtractOp::create(*vector.builder, vector.value, 0)};
}

//===----------------------------------------------------------------------===//
// Control flow
//===----------------------------------------------------------------------===//

Vals Emitter::loop(const Term &begin, const Term &end, const Term &step,
                   ArrayRef<Val> initial, function_ref<Vals(Val, Vals)> body) {
  Vals bounds = {integer(begin), integer(end), integer(step)};
  auto op = scf::ForOp::create(
      *this, bounds[0], bounds[1], bounds[2], unwrap(initial),
      [&](OpBuilder &, Location, Value i, ValueRange carried) {
        scf::YieldOp::create(*this, unwrap(body(wrap(i), wrap(carried))));
      });
  return wrap(op.getResults());
}

void Emitter::loop(const Term &begin, const Term &end, const Term &step,
                   function_ref<void(Val)> body) {
  loop(begin, end, step, {}, [&](Val i, const Vals &) {
    body(i);
    return Vals();
  });
}

Vals Emitter::loopWhile(ArrayRef<Val> initial,
                        function_ref<Val(Vals)> condition,
                        function_ref<Vals(Vals)> body) {
  SmallVector<Value> values = unwrap(initial);
  auto op = scf::WhileOp::create(
      *this, ValueRange(values).getTypes(), values,
      [&](OpBuilder &, Location, ValueRange carried) {
        scf::ConditionOp::create(*this, condition(wrap(carried)), carried);
      },
      [&](OpBuilder &, Location, ValueRange carried) {
        scf::YieldOp::create(*this, unwrap(body(wrap(carried))));
      });
  return wrap(op.getResults());
}

Vals Emitter::loopVectors(Val extent, int64_t lanes, ArrayRef<Val> initial,
                          function_ref<Vals(Val, Val, Vals)> body) {
  Val whole = extent / lanes * lanes;
  Vals carried(initial);
  if (whole.getConstant() != 0)
    carried = loop(0, whole, lanes, carried, [&](Val i, Vals values) {
      return body(i, {}, std::move(values));
    });
  return when(whole < extent, carried, [&] {
    return body(whole, firstLanes(extent - whole, lanes), carried);
  });
}

void Emitter::loopVectors(Val extent, int64_t lanes,
                          function_ref<void(Val, Val)> body) {
  loopVectors(extent, lanes, {}, [&](Val start, Val mask, const Vals &) {
    body(start, mask);
    return Vals();
  });
}

Vals Emitter::when(Val condition, ArrayRef<Val> otherwise,
                   function_ref<Vals()> body) {
  if (std::optional<int64_t> known = condition.getConstant())
    return *known ? body() : Vals(otherwise);
  auto op = scf::IfOp::create(
      *this, condition,
      [&](OpBuilder &, Location) {
        scf::YieldOp::create(*this, unwrap(body()));
      },
      [&](OpBuilder &, Location) {
        scf::YieldOp::create(*this, unwrap(otherwise));
      });
  return wrap(op.getResults());
}

void Emitter::when(Val condition, function_ref<void()> body) {
  when(condition, {}, [&] {
    body();
    return Vals();
  });
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

static unsigned getAlignment(const Memory &memory) {
  return std::max(memory.alignment, memory.getElementBytes());
}

static Val offsetPointer(const Memory &memory, Val offset) {
  ImplicitLocOpBuilder &b = *memory.pointer.builder;
  Type type = memory.pointer.value.getType();
  if (offset.getLanes())
    type = VectorType::get(offset.getLanes(), type);
  return {&b, LLVM::GEPOp::create(b, type, memory.element, memory.pointer,
                                  ValueRange(offset.value))};
}

static Val orAll(Val mask, Val like) {
  ImplicitLocOpBuilder &b = *like.builder;
  return (mask ? mask : kernel::makeConstant(b, b.getI1Type(), 1))
      .broadcast(like.getLanes());
}

Memory Memory::operator+(const Term &offset) const {
  Val elements = offset.val
                     ? offset.val
                     : kernel::makeInteger(*pointer.builder, offset.integer);
  return {offsetPointer(*this, elements), element, isConstant, /*alignment=*/1,
          isVolatile};
}

Val Memory::load(int64_t lanes, Val mask) const {
  ImplicitLocOpBuilder &b = *pointer.builder;
  Val zeros = kernel::makeConstant(b, element, 0).broadcast(lanes);
  Type type = zeros.value.getType();
  if (mask)
    return {&b,
            LLVM::MaskedLoadOp::create(b, type, pointer, mask.broadcast(lanes),
                                       zeros.value, getAlignment(*this))};
  auto op = LLVM::LoadOp::create(b, type, pointer, getAlignment(*this));
  op.setVolatile_(isVolatile);
  op.setInvariant(isConstant);
  return {&b, op};
}

void Memory::store(Val value, Val mask) const {
  if (mask)
    LLVM::MaskedStoreOp::create(*pointer.builder, value, pointer, mask,
                                getAlignment(*this));
  else
    LLVM::StoreOp::create(*pointer.builder, value, pointer,
                          getAlignment(*this));
}

Val Memory::gather(Val offsets, Val mask) const {
  ImplicitLocOpBuilder &b = *pointer.builder;
  Val zeros = kernel::makeConstant(b, element, 0).broadcast(offsets.getLanes());
  Val pointers = offsetPointer(*this, offsets);
  return {&b, LLVM::masked_gather::create(b, zeros.value.getType(), pointers,
                                          orAll(mask, offsets), zeros.value,
                                          getAlignment(*this))};
}

void Memory::scatter(Val value, Val offsets, Val mask) const {
  Val pointers = offsetPointer(*this, offsets);
  LLVM::masked_scatter::create(*pointer.builder, value, pointers,
                               orAll(mask, offsets), getAlignment(*this));
}
