//===- NNToLinalg.cpp - A whole model, in upstream dialects ---------------===//

#include "Lowering.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Func/Transforms/FuncConversions.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Transforms/Passes.h"
#include "mod/Conversion/Passes.h"
#include "mod/Dialect/Mod/Branches.h"
#include "mod/Dialect/Mod/Passes.h"

namespace mod {
#define GEN_PASS_DEF_CONVERTNNTOLINALGPASS
#include "mod/Conversion/Passes.h.inc"
} // namespace mod

using namespace mlir;
using namespace mod;
using namespace mod::nn;

//===----------------------------------------------------------------------===//
// Sizes
//===----------------------------------------------------------------------===//

SizeConverter::SizeConverter() {
  addConversion([](Type type) { return type; });
  addConversion([](RankedTensorType type) {
    return RankedTensorType::get(type.getShape(),
                                 getSignless(type.getElementType()));
  });
}

void SizeConverter::bind(LinalgBuilder &b, Type named, Value tensor) {
  for (auto [axis, size] : llvm::enumerate(getShape(named)))
    if (size.getSymbol() && !symbols.contains(size.getSymbol()))
      symbols[size.getSymbol()] =
          tensor::DimOp::create(b, tensor, int64_t(axis));
}

Value SizeConverter::compute(LinalgBuilder &b, const Atom *atom) const {
  if (atom->kind == Atom::Symbol)
    return arith::IndexCastOp::create(b, b.getI64Type(), symbols.at(atom));
  Value x = compute(b, atom->lhs), y = compute(b, atom->rhs);
  if (atom->kind == Atom::Min || atom->kind == Atom::Max)
    return atom->kind == Atom::Min ? b.min(x, y) : b.max(x, y);
  y = atom->rhs.isConstant() ? y : b.max(y, b.integer(1));
  Value quotient = atom->lhs.isNonNegative()
                       ? b.div(x, y)
                       : arith::FloorDivSIOp::create(b, x, y);
  return atom->kind == Atom::Mod ? b.sub(x, b.mul(quotient, y)) : quotient;
}

Value SizeConverter::compute(LinalgBuilder &b, const Dim &size) const {
  Value sum;
  for (const Dim::Term &term : size.getTerms()) {
    Value value;
    if (term.coefficient != 1 || term.atoms.empty())
      value = b.integer(term.coefficient);
    for (const Atom *atom : term.atoms)
      value = value ? b.mul(value, compute(b, atom)) : compute(b, atom);
    sum = sum ? b.add(sum, value) : value;
  }
  return sum ? sum : b.integer(0);
}

OpFoldResult SizeConverter::getSize(LinalgBuilder &b, const Dim &size) const {
  if (std::optional<int64_t> constant = size.getConstant())
    return b.getIndexAttr(*constant);
  if (const Atom *symbol = size.getSymbol())
    return symbols.at(symbol);
  return b.createOrFold<arith::IndexCastOp>(b.getIndexType(), compute(b, size));
}

LinalgBuilder::Sizes SizeConverter::getSizes(LinalgBuilder &b,
                                             Value named) const {
  return llvm::map_to_vector<6>(
      getShape(named), [&](const Dim &size) { return getSize(b, size); });
}

//===----------------------------------------------------------------------===//
// The ops that define symbols, and those that only change their types
//===----------------------------------------------------------------------===//

static bool isOurs(NamedAttribute attribute) {
  StringRef dialect = attribute.getName().getValue().split('.').first;
  return dialect == "nn" || dialect == "mod";
}

static void dropOurAttributes(Operation *op) {
  op->setDiscardableAttrs(
      llvm::filter_to_vector(op->getDiscardableAttrs(), std::not_fn(isOurs)));
}

namespace {
struct ModelLowering final : OpConversionPattern<func::FuncOp> {
  ModelLowering(SizeConverter &converter, MLIRContext *context)
      : Base(converter, context), converter(converter) {}

  LogicalResult
  matchAndRewrite(func::FuncOp model, OpAdaptor,
                  ConversionPatternRewriter &rewriter) const override {
    FailureOr<Block *> entry =
        rewriter.convertRegionTypes(&model.getBody(), converter);
    SmallVector<Type> results;
    if (failed(entry) ||
        failed(converter.convertTypes(model.getResultTypes(), results)))
      return rewriter.notifyMatchFailure(model, "a type has no conversion");
    LinalgBuilder b(model.getLoc(), rewriter);
    b.setInsertionPointToStart(*entry);
    bindInputs(b, model, (*entry)->getArguments());
    rewriter.modifyOpInPlace(model, [&] {
      model.setType(b.getFunctionType((*entry)->getArgumentTypes(), results));
    });
    return success();
  }

  /// Reads the symbols from the inputs, and asserts what the model assumes.
  void bindInputs(LinalgBuilder &b, func::FuncOp model,
                  ValueRange inputs) const {
    ArrayRef<Type> types = model.getArgumentTypes();
    for (auto [named, input] : llvm::zip(types, inputs))
      converter.bind(b, named, input);
    llvm::DenseSet<const Atom *> seen;
    for (auto [i, input] : llvm::enumerate(inputs)) {
      for (auto [axis, size] : llvm::enumerate(getShape(types[i]))) {
        if (size.isConstant() ||
            (size.getSymbol() && seen.insert(size.getSymbol()).second))
          continue;
        Value given = b.getSize(input, int64_t(axis));
        cf::AssertOp::create(b, b.equal(given, converter.compute(b, size)),
                             toText("expected input '", getInputName(model, i),
                                    "' of shape ",
                                    toString(getShape(types[i]))));
      }
    }
    for (const Dim &slack : getAssumptions(model))
      cf::AssertOp::create(b,
                           b.atMost(b.integer(0), converter.compute(b, slack)),
                           toText("expected sizes with ", slack, " >= 0"));
  }

  SizeConverter &converter;
};

/// The same op, on builtin tensors. A route's rows give the value of its K.
template <typename Op>
struct Retype final : OpConversionPattern<Op> {
  Retype(SizeConverter &converter, MLIRContext *context)
      : OpConversionPattern<Op>(converter, context), converter(converter) {}

  LogicalResult
  matchAndRewrite(Op op, Op::Adaptor adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    SmallVector<Type> types;
    if (failed(converter.convertTypes(op->getResultTypes(), types)))
      return rewriter.notifyMatchFailure(op, "a type has no conversion");
    LinalgBuilder b(op.getLoc(), rewriter);
    auto builtin = Op::create(b, types, adaptor.getOperands(), op->getAttrs());
    dropOurAttributes(builtin);
    if constexpr (std::is_same_v<Op, RouteOp>)
      converter.bind(b, op.getRows().getType(), builtin.getRows());
    rewriter.replaceOp(op, builtin);
    return success();
  }

  SizeConverter &converter;
};
} // namespace

//===----------------------------------------------------------------------===//
// The pass
//===----------------------------------------------------------------------===//

/// Throws unless each size comes from an input or an earlier route.
static void checkSymbols(func::FuncOp model) {
  llvm::DenseSet<const Atom *> known;
  auto check = [&](ArrayRef<Dim> sizes) {
    for (const Dim &size : sizes)
      size.forEachSymbol([&](const Atom *symbol) {
        require(known.contains(symbol), "no input has the dimension ",
                Dim(symbol));
      });
  };
  for (Type type : model.getArgumentTypes())
    for (const Dim &size : getShape(type))
      known.insert(size.getSymbol());
  for (Type type : model.getArgumentTypes())
    check(getShape(type));
  check(getAssumptions(model));
  for (Operation &op : model.getOps()) {
    if (auto route = dyn_cast<RouteOp>(op))
      require(known.insert(route.getSlots().getSymbol()).second, "the symbol ",
              route.getSlots(), " is defined twice");
    for (Type type : op.getResultTypes())
      check(getShape(type));
    for (NamedAttribute attribute : op.getAttrs())
      if (auto dims = dyn_cast<DimsAttr>(attribute.getValue()))
        check(dims.getValue());
  }
}

/// Gives the inputs and outputs their names as upstream spells them, and no
/// more.
static void identifyPorts(func::FuncOp model) {
  mlir::Builder b(model);
  auto identify = [&](unsigned count, auto getName) {
    return llvm::map_to_vector(llvm::seq(count), [&](unsigned i) {
      return b.getDictionaryAttr(b.getNamedAttr(
          "ml_program.identifier", b.getStringAttr(getName(model, i))));
    });
  };
  model.setAllArgAttrs(identify(model.getNumArguments(), getInputName));
  model.setAllResultAttrs(identify(model.getNumResults(), getOutputName));
}

/// Throws what the patterns could not report.
static void checkModel(func::FuncOp model) {
  require(
      getBranches(model).size() == 1,
      "cannot lower a merged decoder to linalg; use --mod-drop-cache first");
  for (Operation &op : model.getOps()) {
    require(!isa<TakeRowsOp, AppendOp, CachedAttentionOp>(op),
            "cannot lower decoding to linalg, since its caches belong to the "
            "runtime; leave out --mod-decode");
    if (auto map = dyn_cast<MapOp>(op))
      require(map.getFn() != Fn::DropoutFactor,
              "cannot lower dropout to linalg; use --mod-grad without train");
  }
  checkSymbols(model);
  for (WeightOp weight : model.getOps<WeightOp>())
    getData(weight);
}

namespace {
struct ConvertNNToLinalg final
    : ModelPass<mod::impl::ConvertNNToLinalgPassBase<ConvertNNToLinalg>> {
  void run(func::FuncOp model) override {
    checkModel(model);
    expandForLinalg(model);
    checkSymbols(model); // A route that nothing reads has gone.

    SizeConverter converter;
    ConversionTarget target(getContext());
    target.addIllegalDialect<NNDialect>();
    target.markUnknownOpDynamicallyLegal(
        [&](Operation *op) { return converter.isLegal(op); });
    target.addDynamicallyLegalOp<func::FuncOp>([&](func::FuncOp op) {
      return converter.isSignatureLegal(op.getFunctionType());
    });
    RewritePatternSet patterns(&getContext());
    populateNNToLinalgPatterns(converter, patterns);
    populateReturnOpTypeConversionPattern(patterns, converter);
    patterns.add<ModelLowering, Retype<RouteOp>, Retype<GatherOp>,
                 Retype<ScatterAddOp>>(converter, &getContext());
    ConversionConfig config;
    config.foldingMode = DialectConversionFoldingMode::Never;
    if (failed(applyFullConversion(model, target, std::move(patterns), config)))
      return signalPassFailure();
    identifyPorts(model);
    dropOurAttributes(model);
    dropOurAttributes(getOperation());
    getWeights(&getContext()).clear();
  }
};
} // namespace

void mod::buildLinalgPipeline(OpPassManager &passes) {
  passes.addPass(createGroupExpertsPass());
  passes.addPass(createConvertNNToLinalgPass());
  passes.addPass(createConvertModToLinalgPass());
  passes.addPass(createCSEPass());
}

void mod::registerLinalgConversions(DialectRegistry &registry) {
  registry.insert<arith::ArithDialect, cf::ControlFlowDialect,
                  linalg::LinalgDialect, math::MathDialect, scf::SCFDialect,
                  tensor::TensorDialect>();
  registerLinalgPasses();
  PassPipelineRegistration<>("mod-to-linalg",
                             "Lowers a whole model to upstream dialects",
                             buildLinalgPipeline);
}
