"""Format a result as text for a terminal."""

from collections.abc import Iterator

from avdetect.inference.results import Result
from avdetect.reporting.evidence import wording
from avdetect.reporting.evidence.subjects import Subject, list_subjects, sort_by_suspicion
from avdetect.reporting.evidence.timeline import Timeline, TimelineRow, build_timeline
from avdetect.utils.text import escape_control_characters

SCORE_CHARACTERS = "▁▂▃▄▅▆▇█"
SKIPPED_CHARACTER = "?"
ABSENT_CHARACTER = "·"
TIMELINE_WIDTH = 60
MAX_LISTED_SUBJECTS = 8
LABEL_WIDTH = 11


def format_result(result: Result) -> str:
    summary = wording.summarize_result(result)
    lines = [f"{result.path}: {summary.headline}", f"  {summary.explanation}"]
    if summary.score:
        lines.append(f"  {summary.score}")
    lines += [f"  {label:<{LABEL_WIDTH}} {text}" for label, text in _generate_fields(result, summary)]
    return "\n".join(map(escape_control_characters, lines))


def _generate_fields(result: Result, summary: wording.Summary) -> Iterator[tuple[str, str]]:
    subjects = list_subjects(result)
    timeline = build_timeline(result, subjects)
    ranked = sort_by_suspicion(subjects)
    for subject in ranked[:MAX_LISTED_SUBJECTS]:
        yield from _generate_subject_fields(subject, subjects, timeline)
    if len(ranked) > MAX_LISTED_SUBJECTS:
        yield (
            "More",
            f"{len(ranked) - MAX_LISTED_SUBJECTS} less suspicious faces or voices; --report and --json list all",
        )
    for row in timeline.rows if timeline else ():
        if not row.key and row.skipped_segments:
            yield from ((row.name, note) for note in row.notes)
    if summary.lip_sync:
        yield "Lip sync", summary.lip_sync
    if len(result.displayed_streams) > 1 and wording.has_usable_score(result):
        yield "Streams", wording.format_named_scores(result.displayed_streams)
    if result.details:
        yield "Details", wording.format_named_scores(result.details)
    if result.credentials:
        yield "Credentials", wording.describe_credentials(result.credentials)
        yield from (
            ("", f"{name}: {value}") for name, value in wording.list_credential_fields(result.credentials).items()
        )
    yield from (("Note", note) for note in summary.notes)


def _generate_subject_fields(
    subject: Subject, subjects: list[Subject], timeline: Timeline | None
) -> Iterator[tuple[str, str]]:
    yield subject.name, f"{wording.LABELS[subject.verdict]} ({wording.describe_appearance(subject, subjects)})"
    yield from (("", line) for line in wording.describe_subject(subject))
    for row in timeline.rows if timeline else ():
        if timeline and row.key == subject.key and row.scored_windows:
            label = "lip mismatch" if row.is_lip_sync else "score"
            yield "", f"{_format_sparkline(timeline, row)} {label}, {wording.format_span(timeline.start, timeline.end)}"


def _format_sparkline(timeline: Timeline, row: TimelineRow) -> str:
    """Return one character for each second, up to `TIMELINE_WIDTH` in total, showing its maximum score."""
    width = min(max(round(timeline.duration), 1), TIMELINE_WIDTH)
    cells = [ABSENT_CHARACTER] * width
    segments = [(start, end, SKIPPED_CHARACTER) for start, end, _ in row.skipped_segments]
    for start, end, score in sorted(row.scored_windows, key=lambda window: window[2]):
        level = min(int(score * len(SCORE_CHARACTERS)), len(SCORE_CHARACTERS) - 1)
        segments.append((start, end, SCORE_CHARACTERS[level]))
    for start, end, character in segments:
        start_index = min(round(start / timeline.duration * width), width - 1)
        end_index = max(round(end / timeline.duration * width), start_index + 1)
        for index in range(start_index, end_index):
            cells[index] = character
    return "".join(cells)
