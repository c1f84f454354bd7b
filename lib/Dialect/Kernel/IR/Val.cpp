//===- Val.cpp - Arithmetic on SSA values, with operators -----------------===//

#include "mod/Dialect/Kernel/Val.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace mod;
using namespace mod::kernel;

Type Val::getElement() const { return getElementTypeOrSelf(value); }

int64_t Val::getLanes() const {
  auto vector = dyn_cast<VectorType>(value.getType());
  return vector ? vector.getNumElements() : 0;
}

std::optional<int64_t> Val::getConstant() const {
  return getLanes() ? std::nullopt : getConstantIntValue(value);
}

Val Val::broadcast(int64_t lanes) const {
  if (!lanes || getLanes())
    return *this;
  return {builder, builder->createOrFold<vector::BroadcastOp>(
                       VectorType::get(lanes, getElement()), value)};
}

Type Val::withElement(Type element) const {
  return getLanes() ? VectorType::get(getLanes(), element) : element;
}

static Val materialize(ImplicitLocOpBuilder &builder, Type element,
                       const Term &number) {
  TypedAttr value = element.isFloat()
                        ? TypedAttr(builder.getFloatAttr(element, number.real))
                        : builder.getIntegerAttr(element, number.integer);
  return {&builder, arith::ConstantOp::create(builder, value)};
}

Val kernel::makeConstant(ImplicitLocOpBuilder &builder, Type element,
                         double value) {
  return materialize(builder, element,
                     element.isFloat() ? Term(value) : Term(int64_t(value)));
}

Val kernel::makeInteger(ImplicitLocOpBuilder &builder, int64_t value) {
  return materialize(builder, builder.getI64Type(), value);
}

/// Gives `a` and `b` one type, of at least `lanes`. An f32 becomes an f64
/// beside one.
static std::pair<Val, Val> unify(const Term &a, const Term &b,
                                 int64_t lanes = 0) {
  Val x = a.val ? a.val : materialize(*b.val.builder, b.val.getElement(), a);
  Val y = b.val ? b.val : materialize(*x.builder, x.getElement(), b);
  for (Val *narrow : {&x, &y})
    if (narrow->getElement().isF32() &&
        (x.getElement().isF64() || y.getElement().isF64()))
      *narrow = narrow->convert<arith::ExtFOp>(x.builder->getF64Type());
  lanes = std::max({lanes, x.getLanes(), y.getLanes()});
  x = x.broadcast(lanes);
  return {x, y.broadcast(lanes)};
}

template <typename IntegerOp, typename FloatOp = IntegerOp>
static Val binary(const Term &a, const Term &b) {
  auto [x, y] = unify(a, b);
  if constexpr (!std::is_same_v<IntegerOp, FloatOp>)
    if (x.isFloat())
      return x.template apply<FloatOp>(y);
  return x.template apply<IntegerOp>(y);
}

static Val compare(arith::CmpIPredicate integers, arith::CmpFPredicate floats,
                   const Term &a, const Term &b) {
  auto [x, y] = unify(a, b);
  return {
      x.builder,
      x.isFloat()
          ? x.builder->createOrFold<arith::CmpFOp>(floats, x.value, y.value)
          : x.builder->createOrFold<arith::CmpIOp>(integers, x.value, y.value)};
}

// clang-format off
Val kernel::operator+(Term a, Term b) { return binary<arith::AddIOp, arith::AddFOp>(a, b); }
Val kernel::operator-(Term a, Term b) { return binary<arith::SubIOp, arith::SubFOp>(a, b); }
Val kernel::operator*(Term a, Term b) { return binary<arith::MulIOp, arith::MulFOp>(a, b); }
Val kernel::operator/(Term a, Term b) { return binary<arith::DivUIOp, arith::DivFOp>(a, b); }
Val kernel::operator%(Term a, Term b) { return binary<arith::RemUIOp, arith::RemFOp>(a, b); }
Val kernel::operator&(Term a, Term b) { return binary<arith::AndIOp>(a, b); }
Val kernel::operator|(Term a, Term b) { return binary<arith::OrIOp>(a, b); }
Val kernel::operator^(Term a, Term b) { return binary<arith::XOrIOp>(a, b); }
Val kernel::operator<<(Term a, Term b) { return binary<arith::ShLIOp>(a, b); }
Val kernel::operator>>(Term a, Term b) { return binary<arith::ShRUIOp>(a, b); }
Val kernel::minimum(Term a, Term b) { return binary<arith::MinSIOp, arith::MinimumFOp>(a, b); }
Val kernel::maximum(Term a, Term b) { return binary<arith::MaxSIOp, arith::MaximumFOp>(a, b); }
// clang-format on

Val kernel::operator<(Term a, Term b) {
  return compare(arith::CmpIPredicate::slt, arith::CmpFPredicate::OLT, a, b);
}

Val kernel::operator<=(Term a, Term b) {
  return compare(arith::CmpIPredicate::sle, arith::CmpFPredicate::OLE, a, b);
}

Val kernel::equal(Term a, Term b) {
  return compare(arith::CmpIPredicate::eq, arith::CmpFPredicate::OEQ, a, b);
}

Val kernel::select(Val condition, Term a, Term b) {
  if (!a.val && !b.val)
    a = makeInteger(*condition.builder, a.integer);
  auto [x, y] = unify(a, b, condition.getLanes());
  return condition.apply<arith::SelectOp>(x, y);
}

Val kernel::operator-(Val a) {
  return a.isFloat() ? a.apply<arith::NegFOp>() : 0 - a;
}

Val kernel::invert(Val a) { return a ^ 1; }
