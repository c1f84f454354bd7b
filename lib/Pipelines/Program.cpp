//===- Program.cpp - The table that the runtime walks ---------------------===//

#include "Library.h"
#include "mod/Dialect/Mod/InputRoles.h"
#include "mod/Dialect/Mod/Source.h"
#include "mod/Dialect/NN/Model.h"
#include "mod/Onnx/Onnx.h"

using namespace mod;
using runtime::Argument;
using runtime::Size;
using runtime::SizeId;

/// Each kernel's variants, whose sizes are in terms of its arguments.
using Kernels = llvm::MapVector<StringRef, mlir::ArrayAttr>;

namespace {
class EntryTable {
public:
  EntryTable(mlir::func::FuncOp function, const WeightsLayout &weights)
      : function(function), weights(weights) {}
  /// A source's entry also says in `decoding` which caches it fills.
  runtime::Entry build(const Kernels &kernels, runtime::Decoding &decoding);

private:
  SizeId add(Size::Op op, int64_t a, int64_t b = 0);
  SizeId add(const Dim &dim);
  SizeId add(const Atom *atom);
  void addPorts();
  Argument getArgument(mlir::Value value);
  runtime::Launch getLaunch(mlir::func::CallOp call, const Kernels &kernels);

  mlir::func::FuncOp function;
  const WeightsLayout &weights;
  runtime::Entry entry;
  std::map<std::tuple<Size::Op, int64_t, int64_t>, SizeId> steps;
  llvm::DenseMap<const Atom *, SizeId> symbols;
};
} // namespace

SizeId EntryTable::add(Size::Op op, int64_t a, int64_t b) {
  auto [step, isNew] = steps.try_emplace({op, a, b}, entry.sizes.size());
  if (isNew)
    entry.sizes.push_back({op, a, b});
  return step->second;
}

SizeId EntryTable::add(const Atom *atom) {
  if (atom->kind == Atom::Symbol) {
    require(symbols.contains(atom), "no input has the dimension ", Dim(atom));
    return symbols[atom];
  }
  static constexpr Size::Op ops[] = {Size::Input, Size::FloorDiv, Size::Mod,
                                     Size::Min, Size::Max};
  SizeId lhs = add(atom->lhs);
  return add(ops[atom->kind], lhs, add(atom->rhs));
}

SizeId EntryTable::add(const Dim &dim) {
  std::optional<SizeId> sum;
  for (const Dim::Term &term : dim.getTerms()) {
    SizeId value = add(Size::Constant, term.coefficient);
    for (const Atom *atom : term.atoms)
      value = add(Size::Mul, value, add(atom));
    sum = sum ? add(Size::Add, *sum, value) : value;
  }
  return sum ? *sum : add(Size::Constant, 0);
}

void EntryTable::addPorts() {
  auto getType = [&](unsigned i) {
    return kernel::getPortType(function.getArgument(i));
  };
  auto isOutput = [&](unsigned i) {
    return bool(function.getArgAttr(i, kernel::outputAttr));
  };
  for (unsigned i = 0; i < function.getNumArguments() && !isOutput(i); ++i)
    for (auto [axis, dim] : llvm::enumerate(nn::getShape(getType(i))))
      if (const Atom *symbol = dim.getSymbol();
          symbol && !symbols.contains(symbol))
        symbols[symbol] = add(Size::Input, i, int64_t(axis));
  auto roles =
      function->getParentOp()->getAttrOfType<mlir::DictionaryAttr>(rolesAttr);
  for (unsigned i = 0; i < function.getNumArguments(); ++i) {
    runtime::Tensor tensor{
        nn::getInputName(function, i),
        int64_t(getDType(mlir::getElementTypeOrSelf(getType(i))))};
    for (const Dim &dim : nn::getShape(getType(i)))
      tensor.shape.push_back({add(dim), dim.str()});
    if (roles && !isOutput(i))
      if (auto role = roles.getAs<mlir::StringAttr>(tensor.name))
        tensor.role = role.str();
    (isOutput(i) ? entry.outputs : entry.inputs).push_back(tensor);
  }
}

Argument EntryTable::getArgument(mlir::Value value) {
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

static runtime::GpuVariant
getVariant(kernel::GpuVariantAttr given, mlir::func::CallOp call,
           function_ref<std::vector<SizeId>(nn::DimsAttr)> addAll) {
  SizeId blocks = addAll(given.getBlocks())[0];
  std::vector<SizeId> estimate = addAll(
      given.getEstimate() ? given.getEstimate()
                          : nn::DimsAttr::get(call.getContext(), {0, 0}));
  runtime::GpuVariant variant{blocks,
                              estimate[0],
                              estimate[1],
                              given.getThreads(),
                              given.getSharedBytes(),
                              given.getResident(),
                              given.getScratchBytes()};
  if (!given.getMaps())
    return variant;
  for (auto map : given.getMaps().getAsRange<kernel::TensorMapAttr>()) {
    int64_t argument = map.getArgument();
    require(
        argument < call.getNumOperands() &&
            llvm::isa<mlir::MemRefType>(call.getOperand(argument).getType()),
        "the variants of @", call.getCallee(), " map argument ", argument,
        ", which is not a buffer");
    variant.maps.push_back({argument, addAll(map.getOffset())[0],
                            addAll(map.getSizes()), addAll(map.getStrides()),
                            addAll(map.getBox())});
  }
  return variant;
}

runtime::Launch EntryTable::getLaunch(mlir::func::CallOp call,
                                      const Kernels &kernels) {
  const auto *callee = kernels.find(call.getCallee());
  auto label = call->getAttrOfType<mlir::StringAttr>(kernel::labelAttr);
  runtime::Launch launch{callee - kernels.begin(), label ? label.str() : ""};
  llvm::DenseMap<const Atom *, Dim> sizes;
  for (auto [i, operand] : llvm::enumerate(call.getOperands())) {
    launch.arguments.push_back(getArgument(operand));
    if (auto size = operand.getDefiningOp<kernel::SizeOp>())
      sizes[kernel::getArgumentSymbol(i).getSymbol()] =
          size.getValue().getValue()[0];
  }
  auto addAll = [&](nn::DimsAttr dims) {
    std::vector<SizeId> added;
    for (const Dim &dim : dims.getValue())
      added.push_back(add(dim.substitute([&](const Atom *s) {
        require(sizes.contains(s), "the variants of @", callee->first, " use ",
                Dim(s), ", which is not a size argument");
        return sizes.at(s);
      })));
    return added;
  };
  for (mlir::Attribute variant : callee->second) {
    if (auto cpu = llvm::dyn_cast<kernel::CpuVariantAttr>(variant))
      launch.shares.push_back({addAll(cpu.getSerialItems())[0],
                               addAll(cpu.getGrain())[0],
                               addAll(cpu.getScratchBytes())[0]});
    else
      launch.variants.push_back(getVariant(
          llvm::cast<kernel::GpuVariantAttr>(variant), call, addAll));
  }
  return launch;
}

/// `slack >= 0`, as people would write it: sequence <= 1024.
static std::string describeAssumption(const Dim &slack) {
  // min(max(x, -x), 1) - 1 says that x is not 0.
  auto getAtom = [](const Dim &dim) {
    return dim.getDegree() ? dim.getTerms()[0].atoms[0] : nullptr;
  };
  const Atom *outer = getAtom(slack);
  if (const Atom *inner = outer ? getAtom(outer->lhs) : nullptr;
      inner && slack == min(max(inner->lhs, -inner->lhs), 1) - 1) {
    const Dim::Term &last = inner->lhs.getTerms().back();
    Dim constant = last.atoms.empty() ? last.coefficient : 0;
    return toText(inner->lhs - constant, " != ", -constant);
  }
  Dim less;
  for (const Dim::Term &term : slack.getTerms()) {
    Dim value = -term.coefficient;
    for (const Atom *atom : term.atoms)
      value = value * Dim(atom);
    less = term.coefficient < 0 ? less + value : less;
  }
  return toText(less, " <= ", slack + less);
}

runtime::Entry EntryTable::build(const Kernels &kernels,
                                 runtime::Decoding &decoding) {
  addPorts();
  if (auto caches = function->getAttrOfType<mlir::ArrayAttr>(sourceCachesAttr))
    for (mlir::Attribute cache : caches) {
      auto shape = llvm::dyn_cast<nn::DimsAttr>(cache);
      require(shape && shape.getValue().size() == 2 &&
                  shape.getValue()[1].isConstant(),
              "expected the rows and the width of a cache, got ", cache);
      decoding.sourceCaches.push_back(
          {add(shape.getValue()[0]), *shape.getValue()[1].getConstant()});
    }
  for (const Dim &slack : nn::getAssumptions(function))
    entry.assumptions.push_back({add(slack), describeAssumption(slack)});
  nn::EntryAttr role = nn::getEntry(function);
  entry.name =
      role.getKind() == nn::EntryKind::Run ? "run" : function.getName();
  if (mlir::StringAttr flag = role.getCondition())
    entry.condition =
        std::ranges::find(entry.inputs, flag.str(), &runtime::Tensor::name) -
        entry.inputs.begin();
  entry.workspace =
      add(function->getAttrOfType<nn::DimsAttr>(kernel::workspaceAttr)
              .getValue()[0]);
  entry.zeroed = add(Dim());
  for (kernel::AllocOp buffer : function.getOps<kernel::AllocOp>())
    if (buffer.getZeroed())
      entry.zeroed =
          add(Size::Max, entry.zeroed,
              add(buffer.getOffsetAttr().getValue()[0] +
                  buffer.getSize().getValue()[0] *
                      getInfo(getDType(nn::getElement(buffer))).bytes));
  for (mlir::func::CallOp call : function.getOps<mlir::func::CallOp>())
    entry.launches.push_back(getLaunch(call, kernels));
  return entry;
}

/// The most that the model accepts of the size `total`, whatever the others.
static int64_t findLimit(mlir::func::FuncOp function, const Dim &total) {
  auto isAccepted = [&](int64_t n) {
    return n < INT32_MAX - 1 &&
           llvm::none_of(
               nn::getAssumptions(function),
               [&](const Dim &slack) {
                 return slack.replace(total, n).isAtMost(-1);
               });
  };
  return *llvm::partition_point(llvm::seq<int64_t>(2, INT32_MAX), isAccepted) -
         1;
}

static void describeDecoding(mlir::func::FuncOp step,
                             runtime::Program &program) {
  auto given = step->getAttrOfType<nn::DecodingAttr>(nn::decodingAttr);
  runtime::Decoding &decoding = program.decoding;
  for (nn::CacheAttr cache : given.getCaches())
    decoding.caches.push_back(
        {cache.getWidth(), cache.getRouter(), cache.getWindow()});
  for (nn::RouterAttr router : given.getRouters())
    decoding.routers.push_back(router.getLabel().str());
  decoding.mostTokens = findLimit(step, given.getTotal().getValue()[0]);
  decoding.readsLength = given.getReadsLength();
  if (decoding.sourceCaches.empty())
    return;
  const std::vector<runtime::Tensor> &inputs = program.entries[0].inputs;
  for (const runtime::Tensor &port : program.entries[1].inputs)
    if (auto found =
            std::ranges::find(inputs, port.name, &runtime::Tensor::name);
        found != inputs.end())
      decoding.sources.push_back(found - inputs.begin());
}

runtime::Program mod::buildProgram(mlir::ModuleOp module,
                                   const WeightsLayout &weights) {
  runtime::Program program;
  program.target = stringifyEnum(kernel::getTarget(module).getArchitecture());
  if (auto checks = module->getAttrOfType<mlir::ArrayAttr>(kernel::checksAttr))
    for (StringRef check : checks.getAsValueRange<mlir::StringAttr>())
      program.checks.push_back(check.str());
  program.weightsHash = weights.hash;
  program.weightsBytes = weights.bytes;
  Kernels kernels;
  for (auto function : module.getOps<mlir::func::FuncOp>()) {
    if (auto variants =
            function->getAttrOfType<mlir::ArrayAttr>(kernel::variantsAttr)) {
      program.kernels.push_back(function.getName().str());
      kernels[function.getName()] = variants;
      std::vector<std::string> &needs = program.needs.emplace_back();
      for (mlir::Attribute variant : variants)
        if (auto cpu = llvm::dyn_cast<kernel::CpuVariantAttr>(variant))
          needs.push_back(cpu.getNeeds().str());
    }
  }
  for (mlir::func::FuncOp entry : nn::getEntries(module)) {
    program.entries.push_back(
        EntryTable(entry, weights).build(kernels, program.decoding));
    if (nn::getEntry(entry).getKind() == nn::EntryKind::Step)
      describeDecoding(entry, program);
  }
  program.decoding.samples =
      llvm::count_if(program.entries, [](const runtime::Entry &entry) {
        return !entry.inputs.empty() &&
               entry.inputs.back().name == kernel::drawsName;
      }) == 2;
  for (const auto &[name, data] : getInputDefaults(module))
    program.defaults.push_back(
        {name,
         int64_t(data.getDType()),
         data.getShape().vec(),
         {data.getBytes().begin(), data.getBytes().end()}});
  return program;
}
