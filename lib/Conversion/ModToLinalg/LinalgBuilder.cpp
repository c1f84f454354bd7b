//===- LinalgBuilder.cpp - Tensors from formulas of scalars ---------------===//

#include "LinalgBuilder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mod;

Access::Access(Value tensor)
    : tensor(tensor), loops(llvm::to_vector(llvm::seq(
                          cast<ShapedType>(tensor.getType()).getRank()))) {}

Access Access::with(int64_t axis, int64_t loop) const {
  Access moved = *this;
  moved.loops[axis] = loop;
  return moved;
}

//===----------------------------------------------------------------------===//
// Tensors
//===----------------------------------------------------------------------===//

LinalgBuilder::Sizes LinalgBuilder::getSizes(Value tensor) {
  return tensor::getMixedSizes(*this, getLoc(), tensor);
}

Value LinalgBuilder::getSize(Value tensor, int64_t axis) {
  return createOrFold<arith::IndexCastOp>(
      getI64Type(), createOrFold<tensor::DimOp>(tensor, axis));
}

Value LinalgBuilder::fill(const Sizes &sizes, Value scalar) {
  Value empty = tensor::EmptyOp::create(*this, sizes, scalar.getType());
  return linalg::FillOp::create(*this, scalar, empty).getResult(0);
}

Value LinalgBuilder::createGeneric(Value output, bool reduces,
                                   ArrayRef<Access> inputs, Body body) {
  SmallVector<utils::IteratorType> iterators(
      cast<ShapedType>(output.getType()).getRank(),
      utils::IteratorType::parallel);
  if (reduces)
    iterators.push_back(utils::IteratorType::reduction);
  auto getMap = [&](const Access &access) {
    auto indices = llvm::map_to_vector(access.loops, [&](int64_t loop) {
      return loop == Access::stretched ? getAffineConstantExpr(0)
                                       : getAffineDimExpr(loop);
    });
    return AffineMap::get(iterators.size(), 0, indices, getContext());
  };
  SmallVector<AffineMap> maps = llvm::map_to_vector<6>(inputs, getMap);
  maps.push_back(getMap(output));
  auto tensors = llvm::map_to_vector(inputs, std::mem_fn(&Access::tensor));
  auto fillBody = [&](OpBuilder &, Location, ValueRange elements) {
    linalg::YieldOp::create(*this, body(elements.drop_back(!reduces)));
  };
  return linalg::GenericOp::create(*this, output.getType(), tensors, output,
                                   maps, iterators, fillBody)
      .getResult(0);
}

Value LinalgBuilder::map(const Sizes &sizes, Type element,
                         ArrayRef<Access> inputs, Body body) {
  return createGeneric(tensor::EmptyOp::create(*this, sizes, element),
                       /*reduces=*/false, inputs, body);
}

Value LinalgBuilder::reduce(const Sizes &sizes, Value initial,
                            ArrayRef<Access> inputs, Body body) {
  return createGeneric(fill(sizes, initial), /*reduces=*/true, inputs, body);
}

Value LinalgBuilder::count(const Sizes &sizes, ArrayRef<Access> inputs,
                           Body isCounted) {
  return reduce(sizes, integer(0), inputs, [&](ValueRange x) {
    Value counts = isCounted(x.drop_back());
    return add(x.back(), arith::ExtUIOp::create(*this, getI64Type(), counts));
  });
}

Value LinalgBuilder::position(int64_t loop) {
  return arith::IndexCastOp::create(*this, getI64Type(),
                                    linalg::IndexOp::create(*this, loop));
}

SmallVector<Value> LinalgBuilder::positions(int64_t loops) {
  return llvm::map_to_vector(llvm::seq(loops),
                             [&](int64_t loop) { return position(loop); });
}

Value LinalgBuilder::extract(Value tensor, ValueRange coordinates) {
  auto indices = llvm::map_to_vector(coordinates, [&](Value coordinate) {
    return createOrFold<arith::IndexCastOp>(getIndexType(), coordinate);
  });
  return tensor::ExtractOp::create(*this, tensor, indices);
}

Value LinalgBuilder::castTo(Type type, Value tensor) {
  return tensor.getType() == type ? tensor
                                  : tensor::CastOp::create(*this, type, tensor);
}

//===----------------------------------------------------------------------===//
// Scalars
//===----------------------------------------------------------------------===//

template <typename FloatOp, typename IntegerOp>
static Value apply(LinalgBuilder &builder, Value a, Value b) {
  if (a.getType().isFloat())
    return FloatOp::create(builder, a, b);
  return IntegerOp::create(builder, a, b);
}

static Value compare(LinalgBuilder &builder, arith::CmpFPredicate floats,
                     arith::CmpIPredicate integers, Value a, Value b) {
  if (a.getType().isFloat())
    return arith::CmpFOp::create(builder, floats, a, b);
  return arith::CmpIOp::create(builder, integers, a, b);
}

Value LinalgBuilder::integer(int64_t value) {
  return arith::ConstantOp::create(*this, getI64IntegerAttr(value));
}

Value LinalgBuilder::number(Type type, double value) {
  return arith::ConstantOp::create(
      *this, type.isFloat() ? TypedAttr(getFloatAttr(type, value))
                            : getIntegerAttr(type, int64_t(value)));
}

Value LinalgBuilder::add(Value a, Value b) {
  return apply<arith::AddFOp, arith::AddIOp>(*this, a, b);
}

Value LinalgBuilder::sub(Value a, Value b) {
  return apply<arith::SubFOp, arith::SubIOp>(*this, a, b);
}

Value LinalgBuilder::mul(Value a, Value b) {
  return apply<arith::MulFOp, arith::MulIOp>(*this, a, b);
}

Value LinalgBuilder::div(Value a, Value b) {
  return apply<arith::DivFOp, arith::DivSIOp>(*this, a, b);
}

Value LinalgBuilder::min(Value a, Value b) {
  return apply<arith::MinimumFOp, arith::MinSIOp>(*this, a, b);
}

Value LinalgBuilder::max(Value a, Value b) {
  return apply<arith::MaximumFOp, arith::MaxSIOp>(*this, a, b);
}

Value LinalgBuilder::equal(Value a, Value b) {
  return compare(*this, arith::CmpFPredicate::OEQ, arith::CmpIPredicate::eq, a,
                 b);
}

Value LinalgBuilder::less(Value a, Value b) {
  return compare(*this, arith::CmpFPredicate::OLT, arith::CmpIPredicate::slt, a,
                 b);
}

Value LinalgBuilder::atMost(Value a, Value b) {
  return compare(*this, arith::CmpFPredicate::OLE, arith::CmpIPredicate::sle, a,
                 b);
}

Value LinalgBuilder::isIndex(Value index, Value size) {
  return arith::CmpIOp::create(*this, arith::CmpIPredicate::ult, index, size);
}

Value LinalgBuilder::both(Value a, Value b) {
  return arith::AndIOp::create(*this, a, b);
}

Value LinalgBuilder::either(Value a, Value b) {
  return arith::OrIOp::create(*this, a, b);
}

Value LinalgBuilder::invert(Value a) {
  return arith::XOrIOp::create(*this, a, number(getI1Type(), 1));
}

Value LinalgBuilder::select(Value condition, Value a, Value b) {
  return arith::SelectOp::create(*this, condition, a, b);
}

Value LinalgBuilder::guard(Value condition, function_ref<Value()> compute,
                           Value otherwise) {
  auto choice = scf::IfOp::create(
      *this, condition,
      [&](OpBuilder &, Location) { scf::YieldOp::create(*this, compute()); },
      [&](OpBuilder &, Location) { scf::YieldOp::create(*this, otherwise); });
  return choice.getResult(0);
}

Value LinalgBuilder::convertFloat(Value x, Type type) {
  if (x.getType() == type)
    return x;
  if (x.getType().getIntOrFloatBitWidth() < type.getIntOrFloatBitWidth())
    return arith::ExtFOp::create(*this, type, x);
  return arith::TruncFOp::create(*this, type, x);
}
