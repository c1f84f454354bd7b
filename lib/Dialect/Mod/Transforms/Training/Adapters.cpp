//===- Adapters.cpp - Adding low-rank adapters, and merging them ----------===//

#include "../Analysis/Blocks.h"
#include "../Options.h"
#include "../Weights/NewWeights.h"
#include "mod/Dialect/Mod/Branches.h"
#include "mod/Dialect/Mod/Passes.h"
#include "mod/Dialect/Mod/Routers.h"
#include "mod/Dialect/NN/Builder.h"
#include "llvm/Support/xxhash.h"

namespace mod {
#define GEN_PASS_DEF_ADDADAPTERSPASS
#define GEN_PASS_DEF_MERGEADAPTERSPASS
#include "mod/Dialect/Mod/Passes.h.inc"
} // namespace mod

using namespace mod;
using namespace mod::nn;
using mlir::Operation;
using mlir::Value;
using mlir::func::FuncOp;

namespace {
struct Adapter {
  WeightOp down, up;
  bool operator==(const Adapter &) const = default;
};

/// The uses of a weight, as the right operand of products.
struct Uses {
  SmallVector<MatMulOp> products;
  bool anyPlain = false, anyTransposed = false, anyOther = false;

  explicit Uses(WeightOp weight) { follow(weight, /*isTransposed=*/false); }
  /// Whether one adapter can stand in for a change to the weight.
  bool areAlike() const { return !anyOther && anyPlain != anyTransposed; }

private:
  void follow(Value matrix, bool isTransposed) {
    for (mlir::OpOperand &use : matrix.getUses()) {
      Operation *user = use.getOwner();
      if (llvm::isa<MatMulOp>(user) && use.getOperandNumber() == 1) {
        products.push_back(llvm::cast<MatMulOp>(user));
        (isTransposed ? anyTransposed : anyPlain) = true;
      } else if (llvm::isa<TransposeOp>(user)) {
        follow(user->getResult(0), !isTransposed);
      } else if (user->getNumResults() &&
                 getMap(user->getResult(0), Fn::Cast)) {
        follow(user->getResult(0), isTransposed);
      } else {
        anyOther = true;
      }
    }
  }
};
} // namespace

static std::string getFactorName(WeightOp weight, StringRef factor) {
  return toText("mod.adapter.", weight.getName(), ".", factor);
}

static void adapt(WeightOp weight, ArrayRef<MatMulOp> products, int64_t rank,
                  int64_t seed) {
  MatMulOp first = products[0];
  ArrayRef<int64_t> shape = first.getRhs().getType().getShape();
  mlir::OpBuilder builder(weight);
  Builder b(builder, weight.getLoc());
  std::mt19937_64 engine(llvm::xxh3_64bits(weight.getName()) + seed);
  Value down = addWeight(b, getFactorName(weight, "down"),
                         drawWeights(engine, {shape[0], rank}));
  Value up =
      addWeight(b, getFactorName(weight, "up"), makeZeros({rank, shape[1]}));
  for (MatMulOp product : products) {
    builder.setInsertionPointAfter(product);
    b.loc = product.getLoc();
    Value change = b.matmul(b.matmul(b.toF32(product.getLhs()), down), up);
    Value sum = b.add(product, b.cast(change, getElement(product)));
    product.getResult().replaceAllUsesExcept(sum, sum.getDefiningOp());
  }
}

static std::vector<float> readFloats(const HostTensor &tensor) {
  std::vector<float> floats(tensor.size());
  std::memcpy(floats.data(), tensor.convert(DType::F32).getBytes().data(),
              floats.size() * sizeof(float));
  return floats;
}

/// `matrix` + `down` . `up`, or + its transpose.
static HostTensor addProduct(const HostTensor &matrix, const HostTensor &down,
                             const HostTensor &up, bool isTransposed) {
  int64_t rows = down.getShape()[0], rank = up.getShape()[0],
          columns = up.getShape()[1];
  std::vector<float> sum = readFloats(matrix), left = readFloats(down),
                     right = readFloats(up), row;
  for (int64_t i = 0; i < rows; ++i) {
    row.assign(columns, 0);
    for (int64_t k = 0; k < rank; ++k)
      for (int64_t j = 0; j < columns; ++j)
        row[j] += left[i * rank + k] * right[k * columns + j];
    for (int64_t j = 0; j < columns; ++j)
      sum[isTransposed ? j * rows + i : i * columns + j] += row[j];
  }
  return HostTensor::ofFloats(matrix.getShape(), sum)
      .convert(matrix.getDType());
}

/// Whether `a` and `b` hold the same elements, but for casts.
static bool areSame(Value a, Value b) {
  if (getShape(a) != getShape(b))
    return false;
  for (Value *x : {&a, &b})
    while (getMap(*x, Fn::Cast) || x->getDefiningOp<ReshapeOp>())
      *x = x->getDefiningOp()->getOperand(0);
  if (a == b)
    return true;
  // Routing may have gathered a value and its cast apart.
  Operation *first = a.getDefiningOp(), *second = b.getDefiningOp();
  return llvm::isa_and_present<GatherOp, TransposeOp>(first) && second &&
         first->getName() == second->getName() &&
         first->getAttrDictionary() == second->getAttrDictionary() &&
         llvm::equal(first->getOperands(), second->getOperands(), areSame);
}

/// Makes the users of `x . W + (x . down) . up` use `product`, its first term,
/// alone. Returns the adapter, whose factors are null if there is none.
static Adapter bypassAdapter(MatMulOp product) {
  auto sum = product->hasOneUse()
                 ? llvm::dyn_cast<MapOp>(*product->user_begin())
                 : nullptr;
  if (!sum || sum.getFn() != Fn::Add || getRank(product.getRhs()) != 2)
    return {};
  Value change = sum.getInputs()[sum.getInputs()[0] == product.getResult()];
  if (change.getType() != product.getType())
    return {};
  if (MapOp cast = getMap(change, Fn::Cast))
    change = cast.getInputs()[0];
  auto second = change.getDefiningOp<MatMulOp>();
  auto first = second ? second.getLhs().getDefiningOp<MatMulOp>() : second;
  if (!first || !areSame(first.getLhs(), product.getLhs()))
    return {};
  auto down = first.getRhs().getDefiningOp<WeightOp>(),
       up = second.getRhs().getDefiningOp<WeightOp>();
  if (!down || !up || getRank(down) != 2 || getRank(up) != 2)
    return {};
  sum.replaceAllUsesWith(product.getResult());
  return {down, up};
}

namespace {
struct AddAdapters final
    : BranchPass<mod::impl::AddAdaptersPassBase<AddAdapters>> {
  using BranchPass::BranchPass;

  void runOnBranch(FuncOp model) override {
    int64_t width = OptionText(rank, "16").asInteger(1),
            start = OptionText(seed, "0").asInteger(0);
    removeRedundancy(model);
    OpSet inside;
    for (const TransformerBlock &block : findBlocks(model))
      inside.set_union(block.getOps());

    llvm::DenseSet<Value> routers = findRouterWeights(model);
    bool any = false;
    for (WeightOp weight : llvm::to_vector(model.getOps<WeightOp>())) {
      Uses uses(weight);
      if (getRank(weight) != 2 || !isFloat(weight) || !uses.areAlike() ||
          routers.contains(weight) ||
          llvm::min_element(weight.getType().getShape())[0] <= width ||
          !llvm::all_of(uses.products,
                        [&](MatMulOp op) { return inside.contains(op); }))
        continue;
      adapt(weight, uses.products, width, start);
      any = true;
    }
    require(any, "no block has a weight matrix wider than the rank, ", width);
  }
};

struct MergeAdapters final
    : ModelPass<mod::impl::MergeAdaptersPassBase<MergeAdapters>> {
  void run(FuncOp model) override {
    NamedTensors &weights = getWeights(&getContext());
    // The graphs of a merged decoder share their weights.
    llvm::StringSet<> merged, factors;
    for (FuncOp branch : getBranches(model)) {
      for (WeightOp weight : branch.getOps<WeightOp>()) {
        Uses uses(weight);
        auto adapters = llvm::map_to_vector(uses.products, bypassAdapter);
        if (llvm::all_of(adapters, [](Adapter each) { return !each.down; }))
          continue;
        require(uses.areAlike() && llvm::all_equal(adapters), "weight '",
                weight.getName(), "' is also used without its adapter");
        auto [down, up] = adapters[0];
        factors.insert_range(ArrayRef{down.getName(), up.getName()});
        if (merged.insert(weight.getName()).second)
          weights.insert_or_assign(weight.getName().str(),
                                   addProduct(getData(weight), getData(down),
                                              getData(up), uses.anyTransposed));
      }
      removeDeadOps(branch);
    }
    require(!merged.empty(), "the model has no adapters");
    getOperation().walk([&](WeightOp used) { factors.erase(used.getName()); });
    for (StringRef name : factors.keys())
      weights.erase(name.str());
  }
};
} // namespace
