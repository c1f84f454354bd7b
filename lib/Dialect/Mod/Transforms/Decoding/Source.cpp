//===- Source.cpp - What a decoder's cross-attention reads ----------------===//
//
// A sequence's source is its inputs that have no tokens, such as an encoder's
// output and the mask of that. Keys and values that depend on nothing else are
// the same at every step, so a function of their own computes them once.
//
//===----------------------------------------------------------------------===//

#include "mod/Dialect/Mod/Source.h"

#include "../Analysis/Dataflow.h"
#include "CacheRows.h"
#include "Positions.h"
#include "mlir/IR/IRMapping.h"
#include "mod/Dialect/Mod/InputRoles.h"

using namespace mod;
using namespace mod::nn;
using mlir::BlockArgument;
using mlir::Operation;
using mlir::Value;
using mlir::func::FuncOp;

using Symbols = llvm::SetVector<const Atom *>;

static void addSymbols(Value value, Symbols &symbols) {
  for (const Dim &size : getShape(value))
    size.forEachSymbol([&](const Atom *symbol) { symbols.insert(symbol); });
}

namespace {
class Splitter {
public:
  Splitter(FuncOp model, const Dim &batch, const Dim &length,
           mlir::Type cacheType);
  bool run();

private:
  bool hasTokens(ArrayRef<Dim> sizes) const;
  SmallVector<AttentionOp> findCrossAttention() const;
  /// Returns the new inputs: the caches' places, and their memory.
  std::pair<Value, Value> addCacheInputs(FuncOp function) const;
  void buildFunction() const;
  void readCaches() const;

  FuncOp model;
  Dim batch;
  mlir::Type cacheType;
  /// The inputs that are no part of the source, and the symbols only they have.
  llvm::BitVector others;
  Symbols tokenSymbols;
  SmallVector<AttentionOp> crossing;
};
} // namespace

Splitter::Splitter(FuncOp model, const Dim &batch, const Dim &length,
                   mlir::Type cacheType)
    : model(model), batch(batch), cacheType(cacheType),
      others(model.getNumArguments()) {
  Symbols own;
  for (BlockArgument input : model.getArguments()) {
    unsigned i = input.getArgNumber();
    others[i] = !getRank(input) || getDim(input, 0) != batch ||
                usesSymbol(input, length) ||
                (batch == 1 && findInputRoles(model)[i] == InputRole::Controls);
    addSymbols(input, others[i] ? tokenSymbols : own);
  }
  tokenSymbols.set_subtract(own);
}

bool Splitter::hasTokens(ArrayRef<Dim> sizes) const {
  return llvm::any_of(sizes, [&](const Dim &size) {
    return llvm::any_of(tokenSymbols,
                        [&](const Atom *symbol) { return size.uses(symbol); });
  });
}

SmallVector<AttentionOp> Splitter::findCrossAttention() const {
  FuncOp function = model;
  SmallVector<Value> roots;
  for (unsigned i : others.set_bits())
    roots.push_back(function.getArgument(i));
  for (Operation &op : function.front().without_terminator()) {
    op.getAttrDictionary().walk([&](DimsAttr dims) {
      if (hasTokens(dims.getValue()))
        roots.push_back(op.getResult(0));
    });
    if (hasTokens(getShape(op.getResult(0))))
      roots.push_back(op.getResult(0));
  }
  ValueSet varying = follow(roots, [](mlir::OpOperand &) { return true; });
  auto isOfSource = [&](Value x) {
    return !varying.contains(x) && getDim(x, 0) == batch &&
           getHeadsWidth(x).isConstant() && !getInputs(x).empty();
  };
  return llvm::filter_to_vector(
      function.getOps<AttentionOp>(), [&](AttentionOp op) {
        return varying.contains(op.getQuery()) && isOfSource(op.getKey()) &&
               isOfSource(op.getValue());
      });
}

std::pair<Value, Value> Splitter::addCacheInputs(FuncOp function) const {
  mlir::Builder builder(function);
  return {addInput(function, "mod.source.places",
                   getTensorType({batch, std::ssize(crossing), 2},
                                 builder.getI64Type())),
          addInput(function, "mod.source.memory",
                   getTensorType(Dim(0), cacheType))};
}

void Splitter::buildFunction() const {
  FuncOp whole = model;
  mlir::OpBuilder builder(whole);
  mlir::IRMapping copies;
  auto source = llvm::cast<FuncOp>(builder.clone(*whole, copies));
  source.setName(sourceName);
  source.setPrivate();
  source.front().getTerminator()->setOperands({});
  std::ignore =
      source.eraseResults(llvm::BitVector(source.getNumResults(), true));
  source->removeAttr(assumeAttr);
  for (const Dim &slack : getAssumptions(whole))
    if (!hasTokens(slack))
      assumeNonNegative(source, slack);

  auto [places, memory] = addCacheInputs(source);
  SmallVector<mlir::Attribute> shapes;
  for (AttentionOp op : crossing) {
    builder.setInsertionPoint(copies.lookup(op.getOperation()));
    Builder b(builder, op.getLoc());
    Value rows =
        joinRows(b, copies.lookup(op.getKey()), copies.lookup(op.getValue()));
    appendRows(b, rows, getDim(rows, 1), memory, places, std::ssize(shapes));
    shapes.push_back(
        builder.getAttr<DimsAttr>(Shape{getDim(rows, 1), getDim(rows, 2)}));
  }
  source->setAttr(sourceCachesAttr, builder.getArrayAttr(shapes));
  removeRedundancy(source);
  llvm::BitVector unused = others;
  unused.resize(source.getNumArguments());
  std::ignore = source.eraseArguments(unused);
}

void Splitter::readCaches() const {
  FuncOp decoder = model;
  auto [places, memory] = addCacheInputs(decoder);
  for (auto [number, each] : llvm::enumerate(crossing)) {
    AttentionOp op = each;
    mlir::OpBuilder builder(op);
    Builder b(builder, op.getLoc());
    Value key = op.getKey(), value = op.getValue();
    Value none =
        b.fill(0, {batch, 0, getHeadsWidth(key) + getHeadsWidth(value)},
               getElement(key));
    Value rows =
        appendRows(b, none, getDim(key, 1), memory, places, int64_t(number));
    std::tie(key, value) = splitRows(b, rows, key, value);
    op.getKeyMutable().set(key);
    op.getValueMutable().set(value);
  }
  removeRedundancy(decoder);
  // What is no longer read still gives its sizes, but has no elements.
  for (unsigned i = 0; i < others.size(); ++i) {
    Value input = decoder.getArgument(i);
    if (others[i] || !input.use_empty())
      continue;
    Shape shape = getShape(input);
    shape.emplace_back(0);
    input.setType(getTensorType(shape, getElement(input)));
  }
  decoder.setType(mlir::FunctionType::get(decoder.getContext(),
                                          decoder.front().getArgumentTypes(),
                                          decoder.getResultTypes()));
}

bool Splitter::run() {
  if (!others.all())
    crossing = findCrossAttention();
  if (crossing.empty())
    return false;
  buildFunction();
  readCaches();
  return true;
}

bool mod::splitSource(FuncOp model, const Dim &batch, const Dim &length,
                      mlir::Type cacheType) {
  return Splitter(model, batch, length, cacheType).run();
}

bool mod::readsSourceLength(FuncOp model) {
  auto source =
      model->getParentOfType<mlir::ModuleOp>().lookupSymbol<FuncOp>(sourceName);
  Symbols symbols;
  for (Value input : source.getArguments())
    addSymbols(input, symbols);
  symbols.remove(getDim(source.getArgument(0), 0).getSymbol());
  return llvm::any_of(symbols, [&](const Atom *symbol) {
    Dim size(symbol);
    // The runtime pads only matrices.
    auto isAwkward = [&](Value x) {
      return usesSymbol(x, size) && getRank(x) != 2;
    };
    auto notices = [&](Operation &op) {
      auto uncached = llvm::dyn_cast<AttentionOp>(op);
      return uncached ? usesSymbol(uncached.getKey(), size)
                      : readsSize(op, size);
    };
    return llvm::any_of(model.getArguments(), isAwkward) ||
           llvm::any_of(model.front().without_terminator(), notices);
  });
}
