"""The right program for a bAbI story, in each of CoRRPUS's styles (Dong and others, 2023)."""

import re

ACTIONS = {
    "go": r"(\w+) (?:moved|went|journeyed|travelled)(?: back)? to the (\w+)",
    "pick_up": r"(\w+) (?:got|took|grabbed|picked up) the (\w+)",
    "drop": r"(\w+) (?:dropped|discarded|left|put down) the (\w+)",
}
UPDATES = {
    "go": ["{0}.location = {1}"],
    "pick_up": ["{1}.carrier = {0}"],
    "drop": ["{1}.carrier = None", "{1}.location = {0}.location"],
    "find": ["print(({0}.carrier or {0}).location)"],
}


def function(name, lines):
    return "\n    ".join([f"def {name}:", *lines])


def updates(action, *arguments):
    return [line.format(*arguments) for line in UPDATES[action]]


LIBRARY = "\n".join(
    [function(f"{action}(who, what)", updates(action, "who", "what")) for action in ACTIONS]
    + [function("find(what)", updates("find", "what"))]
)


def sentences(row):
    return re.findall(r"\w[^.]*\.", row["story"])


def events(row):
    """Each sentence, with its action and that action's arguments."""
    for sentence in sentences(row):
        for action, pattern in ACTIONS.items():
            if found := re.match(pattern, sentence):
                yield sentence, action, found[1], f'"{found[2]}"' if action == "go" else found[2]


def sought(row):
    return row["question"].split()[-1].rstrip("?")


def comment(row):
    lines = [
        line for sentence, *event in events(row) for line in (f"# {sentence}", *updates(*event))
    ]
    return function("story()", [*lines, *updates("find", sought(row))])


def specific(row):
    named = [("_".join(re.findall(r"\w+", sentence)), event) for sentence, *event in events(row)]
    calls = [f"{name}()" for name, _ in named]
    story = function("story()", [*calls, *updates("find", sought(row))])
    return "\n".join([story, *(function(f"{n}()", updates(*e)) for n, e in dict(named).items())])


def calls(row):
    """Each sentence and then the question, with its call of the library."""
    told = [(sentence, f"{action}({who}, {what})") for sentence, action, who, what in events(row)]
    return [*told, (row["question"], f"find({sought(row)})")]


def abstract(row):
    return function("story()", [call for _, call in calls(row)])


STYLES = {"comment": comment, "specific": specific, "abstract": abstract}
