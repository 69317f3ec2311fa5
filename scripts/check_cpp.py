"""Checks that no compiler makes: check_cpp.py awaits|mutexes FILE...

awaits   GCC 12 destroys some temporaries twice if they are made in the operand of co_await, and
         lays a coroutine's frame out wrongly if a condition awaits where no variable is in scope.
mutexes  Clang's analysis passes a mutex that is not declared to guard anything.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A position in a file, and what is wrong there.
Finding = tuple[int, str]

NOT_CODE = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | R"(\w*)\(.*?\)\1" | "(?:\\.|[^"\\\n])*" """
    r"""| (?<!\w)'(?:\\.|[^'\\\n])*'""",
    re.DOTALL | re.VERBOSE,
)
CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
SCALAR = re.compile(r"\b(u?int\d*(_t)?|size_t|bool|char|float|double)$")
VARIABLE = re.compile(
    r"[;{}]\s*(?!(?:co_\w+|return|else|do|case|goto|delete|using|static|constexpr)\b)"
    r"(?:PARAMD_CO_ASSIGN_OR_RETURN|"
    r"(?:const )?[\w:]+(?:<[^;]*>)?[&*]* (?:const )?(?:\w+ ?[=;:({]|\[))"
)
MUTEX = re.compile(
    r"\b(?:\w*Mutex|std::\w*mutex)\b(?:[^;(){}*&]*>)?\s+(\w+)\s*(?:[;{=[]|ABSL_|\(absl::kConstInit)"
)
EXCUSE = re.compile(r"Guards no field: \S")


def only_code(text: str) -> str:
    """The text with spaces in place of its comments and literals."""
    return NOT_CODE.sub(lambda match: " " * len(match[0]), text)


def after_bracket(code: str, start: int) -> int:
    """The position after the bracket that closes the one at `start`."""
    depth = 0
    for at in range(start, len(code)):
        depth += (code[at] == code[start]) - (code[at] == CLOSERS[code[start]])
        if depth == 0:
            return at + 1
    return len(code)


def operand_end(code: str, at: int) -> int:
    """Where the unary expression that starts at `at` ends."""
    at = re.compile(r"[^\w([{]*").match(code, at).end()
    while True:
        at = re.compile(r"(?:[\w\s.\\]|::|->)*").match(code, at).end()
        if re.compile(r"<[^;{}]*?>\s*(?:[({]|::)|[([{]").match(code, at) is None:
            return at
        at = after_bracket(code, at)


def check_operand(code: str, at: int, end: int) -> Iterator[Finding]:
    while at < end:
        before = code[max(at - 200, 0) : at].rstrip()
        if code[at] == "?":
            yield at, "the result of ?:"
        elif code[at] == "{" and not SCALAR.search(before):
            yield at, "an object in braces"
        elif code[at] == "[" and not re.search(r"[\w)\]]$", before.removesuffix("co_await")):
            captures = code[at + 1 : after_bracket(code, at) - 1].split(",")
            if not all(re.fullmatch(r"\s*(&\s*[\w.]*|this)?\s*", item) for item in captures):
                yield at, "a lambda that captures by value or with an initialiser"
            # What its body makes is no temporary of this operand.
            at = after_bracket(code, at)
            while at < end and code[at] != "{":
                at = after_bracket(code, at) if code[at] == "(" else at + 1
            at = after_bracket(code, at) if at < end else end
            continue
        at += 1


def opening_bracket(code: str, at: int, opener: str) -> int:
    """The position of the innermost such bracket that is open just before `at`, or -1."""
    depth = 0
    for start in reversed(range(at)):
        depth += (code[start] == opener) - (code[start] == CLOSERS[opener])
        if depth == 1:
            return start
    return -1


def own_statements(code: str, start: int) -> str:
    """What the braces at `start` hold, with the brackets in it emptied."""
    text, at, end = "{", start + 1, after_bracket(code, start)
    while at < end:
        is_bracket = code[at] in "({"
        text += code[at] + CLOSERS[code[at]] if is_bracket else code[at]
        at = after_bracket(code, at) if is_bracket else at + 1
    return text


def is_in_scope_of_variable(code: str, at: int) -> bool:
    """Whether a block or a loop around `at`, within its function, declares a variable."""
    while (at := opening_bracket(code, at, "{")) >= 0:
        if VARIABLE.search(own_statements(code, at)):
            return True
        head = code[:at].rstrip()
        if head.endswith(")"):
            start = opening_bracket(head, len(head) - 1, "(")
            head, condition = head[:start].rstrip(), head[start + 1 :]
            if re.search(r"\bfor$", head) and VARIABLE.match(";" + condition):
                return True
        if not re.search(r"(\b(if|else|for|while|do|switch|try|catch)|[;{}:])$", head[-20:]):
            break
    return False


def check_awaits(text: str) -> Iterator[Finding]:
    code = only_code(text)
    for match in re.finditer(r"(?<!operator )\bco_await\b", code):
        for at, what in check_operand(code, match.end(), operand_end(code, match.end())):
            yield at, f"GCC 12 may destroy {what} twice inside a co_await. Give it a name first."
    for match in re.finditer(r"\b(?:if|for|while|switch) \(", code):
        condition = code[match.end() : after_bracket(code, match.end() - 1)]
        if not re.search(r"\bco_await\b", condition) or VARIABLE.match(";" + condition):
            continue
        if not is_in_scope_of_variable(code, match.start()):
            problem = "GCC 12 miscompiles a co_await in a condition where no variable is in scope."
            yield match.start(), f"{problem} Give its result a name first."


def enclosing_block(code: str, at: int) -> tuple[str, str]:
    """What stands before the innermost braces around `at`, and what stands in them."""
    start = opening_bracket(code, at, "{")
    if start < 0:
        return "namespace", code
    return re.split("[;{}]", code[:start])[-1], code[start : after_bracket(code, start)]


def comment_beside(text: str, at: int) -> str:
    """The line at `at`, and the comment just above it."""
    lines = text[: text.find("\n", at)].splitlines()
    beside = [lines.pop()]
    while lines and lines[-1].lstrip().startswith("//"):
        beside.insert(0, lines.pop())
    return " ".join(line.strip(" /") for line in beside)


def check_mutexes(text: str) -> Iterator[Finding]:
    code = only_code(text)
    for match in MUTEX.finditer(code):
        head, block = enclosing_block(code, match.start())
        # No annotation can be put on a function's variables.
        if not re.search(r"\b(class|struct|namespace)\b(?![^<>]*>)", head):
            continue
        if re.search(rf"GUARDED_BY\([^()]*\b{match[1]}\)", block):
            continue
        if not EXCUSE.search(comment_beside(text, match.start())):
            advice = 'Add ABSL_GUARDED_BY, or a comment "Guards no field: REASON".'
            yield match.start(), f"{match[1]} is declared to guard nothing. {advice}"


def main() -> None:
    check = {"awaits": check_awaits, "mutexes": check_mutexes}[sys.argv[1]]
    found = []
    for name in sys.argv[2:]:
        text = Path(name).read_text()
        for at, problem in check(text):
            line = text.count("\n", 0, at) + 1
            found.append(f"{name}:{line}: {problem}")
    if found:
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
