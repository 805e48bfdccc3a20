"""The right program for a bAbI story, in each of CoRRPUS's styles (Dong and others, 2023)."""

import re

ACTIONS = {
    "go": r"(\w+) (?:moved|went|journeyed|travelled)(?: back)? to the (\w+)",
    "pick_up": r"(\w+) (?:got|took|grabbed|picked up) the (\w+)",
    "drop": r"(\w+) (?:dropped|discarded|left|put down) the (\w+)",
}
UPDATES = {
    "go": ["{0}.location = {1}", "for item in {0}.inventory:", "    item.location = {1}"],
    "pick_up": ["{0}.inventory.append({1})", "{1}.location = {0}.location"],
    "drop": ["{0}.inventory.remove({1})", "{1}.location = {0}.location"],
}


def function(name, lines):
    return "\n    ".join([f"def {name}:", *lines])


def updates(action, *arguments):
    return [line.format(*arguments) for line in UPDATES[action]]


LIBRARY = "\n".join(function(f"{a}(who, what)", updates(a, "who", "what")) for a in ACTIONS)


def events(row):
    """Each sentence, with its action and that action's arguments."""
    for sentence in re.findall(r"\w[^.]*\.", row["story"]):
        for action, pattern in ACTIONS.items():
            if found := re.match(pattern, sentence):
                yield sentence, action, found[1], f'"{found[2]}"' if action == "go" else found[2]


def ask(row):
    return f"print({row['question'].split()[-1].rstrip('?')}.location)"


def comment(row):
    lines = [
        line for sentence, *event in events(row) for line in (f"# {sentence}", *updates(*event))
    ]
    return function("story()", [*lines, ask(row)])


def specific(row):
    named = [("_".join(re.findall(r"\w+", sentence)), event) for sentence, *event in events(row)]
    story = function("story()", [*(f"{name}()" for name, _ in named), ask(row)])
    return "\n".join([story, *(function(f"{n}()", updates(*e)) for n, e in dict(named).items())])


def abstract(row):
    calls = [f"{action}({who}, {what})" for _, action, who, what in events(row)]
    return function("story()", [*calls, ask(row)])


STYLES = {"comment": comment, "specific": specific, "abstract": abstract}
