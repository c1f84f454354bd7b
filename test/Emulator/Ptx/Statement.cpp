// Hands an instruction's modifiers and operands to its decoder, checking each.

#include "Ptx/Statement.h"

#include <algorithm>

using namespace emu;

int emu::findWord(std::string_view list, std::string_view word) {
  for (int position = 0; !list.empty(); ++position) {
    size_t end = std::min(list.find(' '), list.size());
    if (list.substr(0, end) == word)
      return position;
    list.remove_prefix(std::min(end + 1, list.size()));
  }
  return -1;
}

RowId ConstantPool::rowOf(Bits value) {
  if (value == 0)
    return zeroRow;
  auto [entry, added] = rows.try_emplace(value, kernel.rowCount);
  if (added)
    kernel.constants.emplace_back(kernel.rowCount++, value);
  return entry->second;
}

Statement::Statement(std::string_view spelling, std::vector<Operand> operands,
                     Kernel &kernel, ConstantPool &constants)
    : spelling(spelling), operands(std::move(operands)), kernel(kernel),
      constants(constants) {
  size_t dot = spelling.find('.');
  opcode = spelling.substr(0, dot);
  while (dot != std::string_view::npos) {
    size_t start = dot + 1;
    dot = spelling.find('.', start);
    modifiers.push_back(spelling.substr(start, dot - start));
  }
}

void Statement::require(bool condition, std::string_view expectation) const {
  if (!condition)
    refuse("expected ", expectation);
}

void Statement::needTarget(Target target) const {
  require(hasTarget(target),
          target == Target::Sm90 ? "target sm_90 or sm_90a" : "target sm_90a");
}

void Statement::finish() const {
  if (!modifiers.empty())
    refuse("unknown modifier '.", modifiers[0], "'");
  require(!hasOperand(), "fewer operands");
}

int Statement::takeOneOf(std::string_view choices) {
  for (auto it = modifiers.begin(); it != modifiers.end(); ++it) {
    if (int position = findWord(choices, *it); position >= 0) {
      modifiers.erase(it);
      return position;
    }
  }
  return -1;
}

unsigned Statement::needOneOf(std::string_view choices) {
  int position = takeOneOf(choices);
  if (position < 0)
    refuse("expected a modifier among: ", choices);
  return position;
}

Type Statement::takeType(std::string_view choices) {
  for (auto it = modifiers.begin(); it != modifiers.end(); ++it) {
    std::optional<Type> type = Type::parse(*it);
    if (!type)
      continue;
    if (findWord(choices, *it) < 0)
      break;
    modifiers.erase(it);
    return *type;
  }
  refuse("expected a type among: ", choices);
}

Type Statement::takeMainType(std::string_view choices) {
  in.modes.setType(takeType(choices));
  return in.modes.type;
}

bool Statement::hasFloatType() const {
  return std::any_of(modifiers.begin(), modifiers.end(), [](auto modifier) {
    return Type::parse(modifier).value_or(Type()).isFloat();
  });
}

Space Statement::takeSpace(std::string_view choices) {
  constexpr std::pair<std::string_view, Space> spaces[] = {
      {"global", Space::Global}, {"const", Space::Global},
      {"shared", Space::Shared}, {"shared::cta", Space::Shared},
      {"local", Space::Local},   {"param", Space::Param}};
  for (auto [name, space] : spaces)
    if (findWord(choices, name) >= 0 && take(name))
      return in.space = space;
  return in.space = Space::Generic;
}

const Operand &Statement::peek() const {
  require(hasOperand(), "more operands");
  return operands[cursor];
}

const Operand &Statement::next() {
  const Operand &operand = peek();
  ++cursor;
  return operand;
}

std::span<const Operand> Statement::nextVector(size_t count) {
  const Operand &vector = next();
  if (count == 1 && vector.kind != Operand::Vector)
    return {&vector, 1};
  require(vector.kind == Operand::Vector && vector.elements.size() == count,
          concat("a vector of ", count));
  return vector.elements;
}

void Statement::checkWidth(const Operand &operand, Type type,
                           Width width) const {
  if (operand.bits < type.bits ||
      (width == Width::Exact && operand.bits != type.bits))
    refuse("expected a register of ", type.bits, " bits, but ", operand.name,
           " has ", operand.bits);
}

void Statement::addDest(const Operand &operand, Type type, Width width) {
  if (operand.kind == Operand::Sink)
    return in.rows.push_back(sinkRow);
  require(operand.kind == Operand::Register && !operand.negated,
          "a declared register as destination");
  checkWidth(operand, type, width);
  in.rows.push_back(operand.row);
  in.written.push_back(operand.row);
}

void Statement::addSource(const Operand &operand, Type type, Width width) {
  require(!operand.negated, "an operand without '!'");
  switch (operand.kind) {
  case Operand::Register:
    checkWidth(operand, type, width);
    return in.rows.push_back(operand.row);
  case Operand::Special:
    return in.rows.push_back(operand.row);
  case Operand::Integer:
    require(!type.isFloat(), "a floating-point immediate");
    return constant(type.kind == Type::Predicate ? operand.value != 0
                                                 : operand.value);
  case Operand::Float:
    if (operand.bits == type.bits)
      return constant(operand.value);
    require(type.is(Format::F32) || type.is(Format::F64),
            "an integer immediate");
    return constant(
        encodeFloat(decodeFloat(operand.value,
                                operand.bits == 64 ? Format::F64 : Format::F32),
                    type.format));
  case Operand::Variable:
    require(opcode == "mov" || opcode == "cvta", "a register or an immediate");
    return operand.row == zeroRow ? constant(operand.value)
                                  : in.rows.push_back(operand.row);
  case Operand::Label:
    refuse("'", operand.name, "' is not declared");
  default:
    refuse("expected a register or an immediate");
  }
}

void Statement::dest(Type type, Width width) { addDest(next(), type, width); }

void Statement::source(Type type, Width width) {
  addSource(next(), type, width);
}

void Statement::destVector(Type type, size_t count, Width width) {
  for (const Operand &element : nextVector(count))
    addDest(element, type, width);
}

void Statement::sourceVector(Type type, size_t count, Width width) {
  for (const Operand &element : nextVector(count))
    addSource(element, type, width);
}

void Statement::destAndPredicate(Type type) {
  if (peek().kind != Operand::Pair) {
    dest(type);
    return in.rows.push_back(sinkRow);
  }
  const Operand &pair = next();
  addDest(pair.elements[0], type, Width::Exact);
  addDest(pair.elements[1], predType, Width::Exact);
}

bool Statement::negatablePredicate() {
  Operand operand = next();
  bool negated = std::exchange(operand.negated, false);
  addSource(operand, predType, Width::Exact);
  return negated;
}

void Statement::uniformOperands(unsigned sources) {
  dest(in.modes.type);
  for (unsigned i = 0; i < sources; ++i)
    source(in.modes.type);
}

Bits Statement::immediate() {
  const Operand &operand = next();
  require(operand.kind == Operand::Integer, "an integer immediate");
  return operand.value;
}

Address Statement::address(Space space) {
  const Operand &memory = next();
  require(memory.kind == Operand::Memory && memory.elements.size() == 1,
          "an address in brackets");
  return addressOf(memory, space);
}

Address Statement::sharedAddress(bool isGeneric) {
  Address result = address(isGeneric ? Space::Generic : Space::Shared);
  if (isGeneric)
    result.offset -= sharedWindow;
  return result;
}

Address Statement::tensorAddress(size_t rank) {
  const Operand &memory = next();
  require(memory.kind == Operand::Memory && memory.elements.size() == rank + 1,
          concat("a tensor map and ", rank, " coordinates in brackets"));
  for (size_t axis = 1; axis <= rank; ++axis)
    addSource(memory.elements[axis], b32Type, Width::Exact);
  return addressOf(memory, Space::Generic);
}

Address Statement::addressOf(const Operand &memory, Space space) const {
  const Operand &base = memory.elements[0];
  if (base.kind == Operand::Register) {
    bool wide = space == Space::Global || space == Space::Generic;
    require(base.bits >= (wide ? 64 : 32), "a wider address register");
    return {base.row, memory.value, lowBits(base.bits)};
  }
  require((base.kind == Operand::Integer && space == Space::Local) ||
              (base.kind == Operand::Variable &&
               (base.space == space ||
                (base.space == Space::Global && space == Space::Generic))),
          "a register, or a variable of the instruction's state space");
  return {base.row, base.value + memory.value};
}

void Statement::boundedSource(Bits largest) {
  require(peek().kind != Operand::Integer || peek().value <= largest,
          concat("an immediate of at most ", largest));
  source(b32Type);
}

void Statement::branchTarget() {
  const Operand &operand = next();
  require(operand.kind == Operand::Label, "a label");
  label = operand.name;
}

void Statement::noteAccess(unsigned bytes) {
  if (in.space == Space::Shared || in.space == Space::Generic)
    kernel.sharedGranule = std::min(kernel.sharedGranule, bytes);
}
