"""Help that lists a command's options under headings, and ends with examples."""

from typing import Any, ClassVar

from typer.core import TyperCommand


class GroupedCommand(TyperCommand):
    """Subclasses fill in the attributes.

    Attributes:
        groups: The names of the parameters under each heading. Any others go under the last.
        examples: What each example does, and its command.
    """

    groups: ClassVar[dict[str, tuple[str, ...]]]
    examples: ClassVar[dict[str, str]]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = {each.name: each.get_help_record(ctx) for each in self.get_params(ctx)}
        sections = {
            heading: [rows.pop(name) for name in names] for heading, names in self.groups.items()
        }
        sections[[*sections][-1]] += rows.values()
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for purpose, command in self.examples.items():
                formatter.write(f"  # {purpose}\n  {command}\n")


class TrainCommand(GroupedCommand):
    groups: ClassVar = {
        "What to train": ("config", "env", "set_", "seed", "start_from"),
        "How long, and where": ("steps", "until_return", "actors", "ranks", "out"),
        "Your own code": ("plugin", "library", "in_process"),
        "Actors on other machines": (
            *("listen", "token", "token_file", "insecure"),
            *("tls_cert", "tls_key", "tls_ca", "tls_name"),
        ),
        "Other options": (),
    }
    examples: ClassVar = {
        "Solve CartPole.": "millpond train cartpole --until-return 475",
        "Train any Gymnasium task.": "millpond train ppo --env LunarLander-v3",
        "Train your own, and keep the best policy.": (
            "millpond train sac --plugin arm.py --env Arm --set evaluation.every_steps=10_000"
        ),
        "Go on with a run.": "millpond train runs/a/config.toml --out runs/a --steps 2_000_000",
        "Start a new run from its policy.": "millpond train harder.toml --from runs/a",
    }
