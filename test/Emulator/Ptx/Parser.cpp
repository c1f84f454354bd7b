// Parses PTX's directives, scopes and operands. What an instruction means is
// left to its decoder in Ops/.

#include "Ptx/Parser.h"

#include "Ops/Ops.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

using namespace emu;

namespace {

template <typename T>
using NameMap = std::unordered_map<std::string_view, T>;

struct Variable {
  std::string_view name;
  Type type;
  uint64_t alignment = 1;
  /// Zero for `name[]`.
  uint64_t bytes = 0;
};

/// The names that one pair of braces declares.
struct Scope {
  struct RegisterRange {
    uint8_t bits;
    uint64_t count;
  };
  struct Branch {
    uint32_t pc;
    std::string_view label;
  };

  NameMap<Operand> names;
  /// `%r<10>`, by prefix. A register gets its row at its first use.
  NameMap<RegisterRange> ranges;
  NameMap<uint32_t> labels;
  std::vector<Branch> unresolved;
};

struct ModuleScope {
  NameMap<Operand> globals;
  /// These take room only in the kernels that use them.
  NameMap<Variable> shared;
};

uint64_t alignTo(uint64_t value, uint64_t alignment) {
  return (value + alignment - 1) / alignment * alignment;
}

Type parseType(Lexer &lexer) {
  std::string_view word = lexer.next();
  std::optional<Type> type = Type::parse(word.substr(1));
  if (word[0] != '.' || !type)
    reject("expected a type, found '", word, "'");
  return *type;
}

/// `.align 16 .b8 name[4][8]`, after the state space.
Variable parseVariable(Lexer &lexer) {
  constexpr uint64_t limit = uint64_t{1} << 30;
  Variable variable;
  if (lexer.accept(".align"))
    variable.alignment = lexer.integer();
  if (!std::has_single_bit(variable.alignment) || variable.alignment > limit)
    reject("expected a power of two as alignment");
  variable.type = parseType(lexer);
  variable.bytes = variable.type.bytes();
  variable.alignment = std::max(variable.alignment, variable.bytes);
  if (lexer.accept(".ptr")) {
    if (findWord(".global .shared .const .local", lexer.peek()) >= 0)
      lexer.next();
    if (lexer.accept(".align"))
      lexer.integer();
  }
  variable.name = lexer.next();
  while (lexer.accept("[")) {
    variable.bytes *=
        lexer.peek() == "]" ? 0 : std::min(lexer.integer(), limit);
    if (variable.bytes >= limit)
      reject("'", variable.name, "' is too large");
    lexer.expect("]");
  }
  return variable;
}

Operand parseNumber(Lexer &lexer) {
  bool negative = lexer.accept("-");
  std::string_view word = lexer.peek();
  Operand number{.kind = Operand::Float, .bits = 64};
  if (findWord("0f 0F 0d 0D", word.substr(0, 2)) >= 0) {
    number.bits = word[1] == 'f' || word[1] == 'F' ? 32 : 64;
    number.value = parseDigits(lexer.next().substr(2), 16);
  } else if (word.find('.') != std::string_view::npos) {
    std::string digits(lexer.next());
    char *end = nullptr;
    number.value = std::bit_cast<Bits>(std::strtod(digits.c_str(), &end));
    if (*end)
      reject("expected a number, found '", digits, "'");
  } else {
    Bits value = lexer.integer();
    return {.kind = Operand::Integer, .value = negative ? -value : value};
  }
  number.value ^= Bits{negative} << (number.bits - 1);
  return number;
}

class KernelParser {
public:
  KernelParser(Lexer &lexer, const ModuleScope &module, Kernel &kernel)
      : lexer(lexer), module(module), kernel(kernel), constants(kernel) {}

  /// Everything after the kernel's name.
  void parse() {
    scopes.emplace_back();
    parseParameters();
    parseLaunchBounds();
    lexer.expect("{");
    scopes.emplace_back();
    while (scopes.size() > 1)
      parseItem();
    for (const Scope::Branch &branch : scopes[0].unresolved)
      reject("label '", branch.label, "' is not defined");

    Instruction &end = kernel.code.emplace_back();
    end.flow = Flow::Exit;
    end.line = lexer.line();
    if (dynamicSharedRow != zeroRow) {
      kernel.staticSharedBytes =
          alignTo(kernel.staticSharedBytes, dynamicSharedAlignment);
      kernel.constants.emplace_back(dynamicSharedRow,
                                    sharedBase + kernel.staticSharedBytes);
    }
    rankInstructions(kernel);
  }

private:
  const Operand &declare(Scope &scope, std::string_view name, Operand operand) {
    operand.name = name;
    auto [entry, added] = scope.names.emplace(name, std::move(operand));
    if (!added)
      reject("'", name, "' is declared twice");
    return entry->second;
  }

  /// Appends the variable to a state space that holds `used` bytes so far.
  const Operand &place(Scope &scope, const Variable &variable, Space space,
                       uint32_t &used, uint32_t limit) {
    uint64_t offset = alignTo(used, variable.alignment);
    if (offset + variable.bytes > limit)
      reject("'", variable.name, "' ends at byte ", offset + variable.bytes,
             " of a state space that allows ", limit);
    used = offset + variable.bytes;
    return declare(
        scope, variable.name,
        {.kind = Operand::Variable,
         .space = space,
         .value = offset + (space == Space::Shared ? sharedBase : 0)});
  }

  const Operand &placeShared(Scope &scope, const Variable &variable) {
    if (variable.bytes)
      return place(scope, variable, Space::Shared, kernel.staticSharedBytes,
                   maxStaticSharedBytes);
    // The dynamic part follows static variables that may be still to come.
    if (dynamicSharedRow == zeroRow)
      dynamicSharedRow = kernel.rowCount++;
    dynamicSharedAlignment =
        std::max(dynamicSharedAlignment, variable.alignment);
    return declare(scope, variable.name,
                   {.kind = Operand::Variable,
                    .space = Space::Shared,
                    .row = dynamicSharedRow});
  }

  void parseParameters() {
    if (!lexer.accept("(") || lexer.accept(")"))
      return;
    do {
      lexer.expect(".param");
      Variable variable = parseVariable(lexer);
      Bits offset =
          place(scopes[0], variable, Space::Param, kernel.parameterBytes, 4096)
              .value;
      kernel.parameters.push_back({static_cast<uint32_t>(offset),
                                   static_cast<uint32_t>(variable.bytes)});
    } while (lexer.accept(","));
    lexer.expect(")");
  }

  Dim3 parseDim3() {
    Dim3 size = {1, 1, 1};
    unsigned axis = 0;
    do
      size[axis++] = lexer.integer();
    while (axis < 3 && lexer.accept(","));
    return size;
  }

  void parseLaunchBounds() {
    while (true) {
      if (lexer.accept(".maxntid"))
        kernel.maxThreads = std::min(kernel.maxThreads, volume(parseDim3()));
      else if (lexer.accept(".reqntid"))
        kernel.requiredBlock = parseDim3();
      else if (lexer.accept(".minnctapersm"))
        kernel.minBlocks = std::clamp<uint64_t>(lexer.integer(), 1, 32);
      else if (lexer.accept(".maxnreg"))
        kernel.maxRegisters = std::min(kernel.maxRegisters, lexer.integer());
      else
        return;
    }
  }

  void parseItem() {
    std::string_view word = lexer.next();
    if (word == "{") {
      scopes.emplace_back();
    } else if (word == "}") {
      closeScope();
    } else if (word == ".loc") {
      lexer.skipLine();
    } else if (word[0] == '.') {
      parseDirective(word);
      lexer.expect(";");
    } else if (lexer.accept(":")) {
      if (!scopes.back().labels.emplace(word, kernel.code.size()).second)
        reject("label '", word, "' is defined twice");
    } else {
      parseInstruction(word);
    }
  }

  void parseDirective(std::string_view word) {
    constexpr std::string_view usedBytesPragma = "\"used_bytes_mask ";
    if (word == ".reg") {
      parseRegisters();
    } else if (word == ".shared") {
      placeShared(scopes.back(), parseVariable(lexer));
    } else if (word == ".local") {
      place(scopes.back(), parseVariable(lexer), Space::Local,
            kernel.localBytes, 512 * 1024);
    } else if (word == ".pragma") {
      std::string_view text = lexer.next();
      if (text.starts_with(usedBytesPragma))
        usedBytes = Lexer(text.substr(usedBytesPragma.size(),
                                      text.size() - usedBytesPragma.size() - 1))
                        .integer();
    } else {
      reject("unknown directive '", word, "'");
    }
  }

  void parseRegisters() {
    uint8_t bits = parseType(lexer).bits;
    do {
      std::string_view name = lexer.next();
      if (lexer.accept("<")) {
        scopes.back().ranges[name] = {bits, lexer.integer()};
        lexer.expect(">");
      } else {
        declare(scopes.back(), name, {.bits = bits, .row = kernel.rowCount++});
      }
    } while (lexer.accept(","));
  }

  void closeScope() {
    Scope scope = std::move(scopes.back());
    scopes.pop_back();
    for (const Scope::Branch &branch : scope.unresolved) {
      if (auto label = scope.labels.find(branch.label);
          label != scope.labels.end())
        kernel.code[branch.pc].target = label->second;
      else
        scopes.back().unresolved.push_back(branch);
    }
  }

  /// A name that nothing declares may yet turn out to be a label.
  Operand lookUp(std::string_view name) {
    size_t digits = name.find_last_not_of("0123456789") + 1;
    for (auto scope = scopes.rbegin(); scope != scopes.rend(); ++scope) {
      if (auto known = scope->names.find(name); known != scope->names.end())
        return known->second;
      auto range = scope->ranges.find(name.substr(0, digits));
      if (range != scope->ranges.end() && digits < name.size() &&
          parseDigits(name.substr(digits), 10) < range->second.count)
        return declare(*scope, name,
                       {.bits = range->second.bits, .row = kernel.rowCount++});
    }
    if (auto global = module.globals.find(name); global != module.globals.end())
      return global->second;
    if (auto shared = module.shared.find(name); shared != module.shared.end())
      return placeShared(scopes[0], shared->second);
    for (SpecialRegister i = 0; i < std::size(specialRegisterNames); ++i) {
      if (specialRegisterNames[i] != name)
        continue;
      kernel.specials.emplace_back(kernel.rowCount, i);
      return declare(
          scopes[0], name,
          {.kind = Operand::Special, .bits = 32, .row = kernel.rowCount++});
    }
    if (name == "WARP_SZ")
      return {.kind = Operand::Integer, .value = warpSize};
    return {.kind = name == "_" ? Operand::Sink : Operand::Label, .name = name};
  }

  Operand parseScalar() {
    if (lexer.atNumber())
      return parseNumber(lexer);
    bool negated = lexer.accept("!");
    Operand operand = lookUp(lexer.next());
    operand.negated = negated;
    return operand;
  }

  /// The rest of a list in braces.
  void parseElements(Operand &operand) {
    do
      operand.elements.push_back(parseScalar());
    while (lexer.accept(","));
    lexer.expect("}");
  }

  Operand parseOperand() {
    Operand operand;
    if (lexer.accept("[")) {
      operand = {.kind = Operand::Memory, .elements = {parseScalar()}};
      if (lexer.accept("+") || lexer.peek() == "-") {
        operand.value = lexer.integer();
      } else if (lexer.accept(",")) {
        lexer.expect("{");
        parseElements(operand);
      }
      lexer.expect("]");
    } else if (lexer.accept("{")) {
      operand.kind = Operand::Vector;
      parseElements(operand);
    } else {
      operand = parseScalar();
      if (lexer.accept("|"))
        return {.kind = Operand::Pair, .elements = {operand, parseScalar()}};
    }
    return operand;
  }

  void parseInstruction(std::string_view spelling) {
    Operand guard;
    if (spelling == "@") {
      guard = parseScalar();
      if (guard.kind != Operand::Register || guard.bits != 1)
        reject("expected a predicate after '@'");
      spelling = lexer.next();
    }
    uint32_t line = lexer.line();
    std::vector<Operand> operands;
    if (lexer.peek() != ";") {
      do
        operands.push_back(parseOperand());
      while (lexer.accept(","));
    }
    Statement statement(spelling, std::move(operands), kernel, constants);
    statement.in.guard = guard.row;
    statement.in.guardNegated = guard.negated;
    statement.in.line = line;
    statement.in.usedBytes = std::exchange(usedBytes, 0xFFFF);
    decode(statement);
    lexer.expect(";");
    if (statement.in.flow == Flow::Branch)
      scopes.back().unresolved.push_back(
          {static_cast<uint32_t>(kernel.code.size()), statement.label});
    kernel.code.push_back(std::move(statement.in));
  }

  Lexer &lexer;
  const ModuleScope &module;
  Kernel &kernel;
  ConstantPool constants;
  std::vector<Scope> scopes;
  RowId dynamicSharedRow = zeroRow;
  uint64_t dynamicSharedAlignment = 16;
  uint16_t usedBytes = 0xFFFF;
};

Target parseHeader(Lexer &lexer, unsigned capability) {
  lexer.expect(".version");
  std::string_view spelling = lexer.next();
  size_t dot = spelling.find('.');
  uint64_t version = parseDigits(spelling.substr(0, dot), 10) * 10 +
                     parseDigits(spelling.substr(dot + 1), 10);
  if (version > 90)
    fail(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "PTX ", spelling,
         " is newer than 9.0");
  lexer.expect(".target");
  std::string_view target = lexer.next();
  auto family = static_cast<Target>(findWord("sm_90 sm_90a", target) + 1);
  if (family == Target::Sm80
          ? findWord("sm_80 sm_86 sm_87 sm_89", target) < 0 || version < 70
          : version < 80)
    reject("expected a target from sm_80 to sm_89 and PTX 7.0 or later, or "
           "sm_90 or sm_90a and PTX 8.0 or later, found ",
           target, " and ", spelling);
  if (parseDigits(target.substr(3, 2), 10) > capability)
    reject("target ", target, " is newer than the device, sm_", capability);
  if (family == Target::Sm90a && capability != 90)
    reject("target sm_90a runs only on sm_90, but the device is sm_",
           capability);
  if (lexer.accept(","))
    lexer.expect("debug");
  lexer.expect(".address_size");
  lexer.expect("64");
  return family;
}

std::vector<uint8_t> parseInitialiser(Lexer &lexer, const Variable &variable) {
  std::vector<uint8_t> bytes(std::max<uint64_t>(variable.bytes, 1));
  if (!lexer.accept("="))
    return bytes;
  bool braced = lexer.accept("{");
  size_t offset = 0, size = variable.type.bytes();
  do {
    Operand number = parseNumber(lexer);
    if (number.kind == Operand::Float && number.bits != variable.type.bits)
      reject("expected an initialiser of ", variable.type.bits, " bits");
    if (offset + size > bytes.size())
      reject("too many initialisers for '", variable.name, "'");
    std::memcpy(&bytes[offset], &number.value, size);
    offset += size;
  } while (braced && lexer.accept(","));
  if (braced)
    lexer.expect("}");
  return bytes;
}

} // namespace

std::vector<Kernel> emu::parseModule(std::string_view text, unsigned capability,
                                     const PlaceVariable &place) {
  Lexer lexer(text);
  ModuleScope module;
  std::vector<Kernel> kernels;
  std::string context;
  try {
    Target target = parseHeader(lexer, capability);
    while (!lexer.peek().empty()) {
      std::string_view word = lexer.next();
      bool external = word == ".extern";
      if (external || word == ".visible" || word == ".weak")
        word = lexer.next();
      if (word == ".entry") {
        Kernel &kernel = kernels.emplace_back();
        kernel.name = lexer.next();
        kernel.target = target;
        context = concat("kernel ", kernel.name, ", ");
        KernelParser(lexer, module, kernel).parse();
        context.clear();
      } else if (word == ".shared") {
        Variable variable = parseVariable(lexer);
        module.shared[variable.name] = variable;
        lexer.expect(";");
      } else if (!external && (word == ".global" || word == ".const")) {
        Variable variable = parseVariable(lexer);
        module.globals[variable.name] = {
            .kind = Operand::Variable,
            .space = Space::Global,
            .value = place(parseInitialiser(lexer, variable))};
        lexer.expect(";");
      } else if (word == ".file") {
        lexer.skipLine();
      } else if (word == ".section") {
        while (!lexer.accept("}"))
          lexer.next();
      } else if (word == ".func") {
        reject("device functions are not supported; inline them");
      } else {
        reject("unknown directive '", word, "'");
      }
    }
  } catch (const Error &error) {
    fail(error.code, context, "PTX line ", lexer.line(), ": ", error.message);
  }
  return kernels;
}
