//===- Program.cpp - The table that the runtime walks ---------------------===//

#include "Library.h"
#include "mod/Dialect/NN/Model.h"

using namespace mod;
using runtime::Argument;
using runtime::Size;
using runtime::SizeId;

namespace {
class EntryBuilder {
public:
  EntryBuilder(mlir::func::FuncOp model, const WeightsLayout &weights)
      : model(model), weights(weights) {}
  runtime::Entry build(const Geometries &geometries);

private:
  SizeId add(Size::Op op, int64_t a, int64_t b = 0);
  SizeId add(const Dim &dim);
  SizeId add(const Atom *atom);
  void addPorts();
  Argument getArgument(mlir::Value value);
  runtime::Launch getLaunch(mlir::func::CallOp call,
                            const Geometries &geometries);

  mlir::func::FuncOp model;
  const WeightsLayout &weights;
  runtime::Entry entry;
  std::map<std::tuple<Size::Op, int64_t, int64_t>, SizeId> steps;
  llvm::DenseMap<const Atom *, SizeId> symbols;
};
} // namespace

SizeId EntryBuilder::add(Size::Op op, int64_t a, int64_t b) {
  auto [step, isNew] = steps.try_emplace({op, a, b}, entry.sizes.size());
  if (isNew)
    entry.sizes.push_back({op, a, b});
  return step->second;
}

SizeId EntryBuilder::add(const Atom *atom) {
  if (atom->kind == Atom::Symbol) {
    require(symbols.contains(atom), "no input has the dimension ", Dim(atom));
    return symbols[atom];
  }
  static constexpr Size::Op ops[] = {Size::Input, Size::FloorDiv, Size::Mod,
                                     Size::Min, Size::Max};
  SizeId lhs = add(atom->lhs);
  return add(ops[atom->kind], lhs, add(atom->rhs));
}

SizeId EntryBuilder::add(const Dim &dim) {
  std::optional<SizeId> sum;
  for (const Dim::Term &term : dim.getTerms()) {
    SizeId value = add(Size::Constant, term.coefficient);
    for (const Atom *atom : term.atoms)
      value = add(Size::Mul, value, add(atom));
    sum = sum ? add(Size::Add, *sum, value) : value;
  }
  return sum ? *sum : add(Size::Constant, 0);
}

void EntryBuilder::addPorts() {
  auto getType = [&](unsigned i) {
    return kernel::getPortType(model.getArgument(i));
  };
  auto isOutput = [&](unsigned i) {
    return bool(model.getArgAttr(i, kernel::outputAttr));
  };
  for (unsigned i = 0; i < model.getNumArguments() && !isOutput(i); ++i)
    for (auto [axis, dim] : llvm::enumerate(nn::getShape(getType(i))))
      if (const Atom *symbol = dim.getSymbol();
          symbol && !symbols.contains(symbol))
        symbols[symbol] = add(Size::Input, i, int64_t(axis));
  for (unsigned i = 0; i < model.getNumArguments(); ++i) {
    runtime::Tensor tensor{
        nn::getInputName(model, i),
        int64_t(getDType(mlir::getElementTypeOrSelf(getType(i))))};
    for (const Dim &dim : nn::getShape(getType(i)))
      tensor.shape.push_back({add(dim), dim.str()});
    (isOutput(i) ? entry.outputs : entry.inputs).push_back(tensor);
  }
}

Argument EntryBuilder::getArgument(mlir::Value value) {
  if (auto port = llvm::dyn_cast<mlir::BlockArgument>(value)) {
    int64_t number = port.getArgNumber(), inputs = std::ssize(entry.inputs);
    return number < inputs ? Argument{Argument::Input, number}
                           : Argument{Argument::Output, number - inputs};
  }
  if (auto size = value.getDefiningOp<kernel::SizeOp>())
    return {Argument::Size, add(size.getValue().getValue()[0])};
  if (auto buffer = value.getDefiningOp<kernel::AllocOp>())
    return {Argument::Workspace, add(buffer.getOffsetAttr().getValue()[0])};
  if (value.getDefiningOp<kernel::StatusOp>())
    return {Argument::Status, 0};
  return {Argument::Weight, weights.offsets.at(value)};
}

runtime::Launch EntryBuilder::getLaunch(mlir::func::CallOp call,
                                        const Geometries &geometries) {
  const auto *kernel = geometries.find(call.getCallee());
  auto node = call.getLoc()->findInstanceOf<mlir::NameLoc>();
  runtime::Launch launch{kernel - geometries.begin(),
                         node ? node.getName().str() : ""};
  llvm::DenseMap<const Atom *, Dim> sizes;
  for (auto [i, operand] : llvm::enumerate(call.getOperands())) {
    launch.arguments.push_back(getArgument(operand));
    if (auto size = operand.getDefiningOp<kernel::SizeOp>())
      sizes[getArgumentSymbol(i).getSymbol()] = size.getValue().getValue()[0];
  }
  for (const Dim &dim : kernel->second)
    launch.geometry.push_back(
        add(dim.substitute([&](const Atom *s) { return sizes.at(s); })));
  return launch;
}

/// `slack >= 0`, as people would write it: sequence <= 1024.
static std::string describeAssumption(const Dim &slack) {
  Dim less;
  for (const Dim::Term &term : slack.getTerms()) {
    Dim value = -term.coefficient;
    for (const Atom *atom : term.atoms)
      value = value * Dim(atom);
    less = term.coefficient < 0 ? less + value : less;
  }
  return toText(less, " <= ", slack + less);
}

runtime::Entry EntryBuilder::build(const Geometries &geometries) {
  addPorts();
  for (const Dim &slack : nn::getAssumptions(model))
    entry.assumptions.push_back({add(slack), describeAssumption(slack)});
  entry.name = model.getName();
  if (auto flag =
          model->getAttrOfType<mlir::StringAttr>(ModDialect::conditionAttr))
    entry.condition =
        std::ranges::find(entry.inputs, flag.str(), &runtime::Tensor::name) -
        entry.inputs.begin();
  entry.workspace = add(
      model->getAttrOfType<nn::DimsAttr>(kernel::workspaceAttr).getValue()[0]);
  for (mlir::func::CallOp call : model.getOps<mlir::func::CallOp>())
    entry.launches.push_back(getLaunch(call, geometries));
  return entry;
}

/// The most that the model accepts of the size `total`, whatever the others.
static int64_t findLimit(mlir::func::FuncOp model, const Dim &total) {
  auto isAccepted = [&](int64_t n) {
    return n < INT32_MAX - 1 &&
           llvm::none_of(
               nn::getAssumptions(model),
               [&](const Dim &slack) {
                 return slack.replace(total, n).isAtMost(-1);
               });
  };
  return *llvm::partition_point(llvm::seq<int64_t>(2, INT32_MAX), isAccepted) -
         1;
}

static runtime::Decoding describeDecoding(mlir::func::FuncOp model) {
  runtime::Decoding decoding;
  auto caches = model->getAttrOfType<mlir::DenseI64ArrayAttr>(nn::cachesAttr);
  if (!caches)
    return decoding;
  for (int64_t i = 0; i + 2 < caches.size(); i += 3)
    decoding.caches.push_back({caches[i], caches[i + 1], caches[i + 2]});
  for (StringRef label : model->getAttrOfType<mlir::ArrayAttr>(nn::routersAttr)
                             .getAsValueRange<mlir::StringAttr>())
    decoding.routers.push_back(label.str());
  decoding.mostTokens = findLimit(model, Dim::symbol("mod.total"));
  return decoding;
}

runtime::Program mod::buildProgram(ArrayRef<mlir::func::FuncOp> entries,
                                   const Geometries &geometries,
                                   const WeightsLayout &weights) {
  runtime::Program program;
  // The entries number their checks alike, and the last knows them all.
  if (auto checks =
          entries.back()->getAttrOfType<mlir::ArrayAttr>(kernel::checksAttr))
    for (StringRef check : checks.getAsValueRange<mlir::StringAttr>())
      program.checks.push_back(check.str());
  if (mlir::func::FuncOp last = entries.back(); last.getName() == "step")
    program.decoding = describeDecoding(last);
  program.weightsHash = weights.hash;
  program.weightsBytes = weights.bytes;
  for (StringRef name : geometries.keys())
    program.kernels.push_back(name.str());
  for (mlir::func::FuncOp entry : entries)
    program.entries.push_back(EntryBuilder(entry, weights).build(geometries));
  return program;
}
