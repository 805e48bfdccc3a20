"""The story interpreter survives any program."""

from hypothesis import given, settings
from hypothesis import strategies as st
from stories import interpreter, styles

many = settings(max_examples=5 * settings().max_examples)


NAMES = st.sampled_from(["a", "b", "who", "None", "1", "'x'", "[]", "print", "go", "grab", "drop"])


FORMS = [
    "{}.location",
    "{}.inventory",
    "{}.carrier",
    "{}({})",
    "{}({}, {})",
    "[{}, {}]",
    "({} == {})",
]


FORMS += ["{}.append({})", "{}.remove({})", "{}(x={})", "{}(*{})", "{}[{}]", "({} is not {})"]


LINES = ["{}", "{} = {}", "print({})", "for a in {}: {}", "if {}: {}", "def go(a, b=1): {}"]


def filled(forms, parts):
    return st.builds(str.format, st.sampled_from(forms), parts, parts, parts)


@many
@given(st.lists(filled(LINES, NAMES | filled(FORMS, NAMES | filled(FORMS, NAMES)))))
def test_any_program_gives_an_answer_or_none(lines):
    for count in range(len(lines)):
        program = "\n".join([styles.LIBRARY, "a.inventory.append(b)", *lines[count : count + 2]])
        assert isinstance(interpreter.run(program), str | None)
