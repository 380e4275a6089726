"""The sentences that explain a result to an analyst. The terminal, the page and the report share them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from avdetect.inference.results import CAVEAT, Credentials, LipSync, Result, TrackScore
from avdetect.inference.verdict_rules import LIP_SYNC_CODES
from avdetect.reasons import ReasonCode, format_reason
from avdetect.reporting.evidence.subjects import (
    Subject,
    find_positions,
    format_person_name,
    list_subjects,
    sort_by_suspicion,
)

GENERATED_CLAUSE = format_reason(ReasonCode.CREDENTIALS_GENERATED)
TAMPERED_CLAUSE = format_reason(ReasonCode.CREDENTIALS_TAMPERED)
HEADLINES = {
    "fake": "Signs of manipulation found",
    "uncertain": "Cannot tell",
    "real": "No signs of manipulation found",
    "unavailable": "Nothing to judge",
    "error": "Not scored",
    "analyzing": "No answer yet",
}
LABELS = {
    "fake": "Signs of manipulation",
    "uncertain": "Cannot tell",
    "real": "No signs found",
    "unjudged": "Not judged",
}
LIP_SYNC_SENTENCES = {
    "matched": "The lips match the speech",
    "mismatched": "The lips do not match the speech",
    "unknown": "Cannot tell whether the lips match the speech",
}
DUB_HINT = "This may be a dub or a voice-over."
CREDENTIAL_STATES = {
    "intact": "The file is unchanged since it was signed. Who signed it is not verified.",
    "tampered": f"{TAMPERED_CLAUSE[0].upper()}{TAMPERED_CLAUSE[1:]}, so they cannot be relied on.",
    "invalid": "They do not pass validation, so they cannot be relied on.",
    "unreadable": "The file may have some, but they could not be read.",
    "remote": "The file says that they are stored online. They were not fetched.",
}
NO_CREDENTIALS = "None were found. Most files have none, so this says nothing about the file."
MAX_LISTED_ITEMS = 4  # of names or times in a sentence
MAX_LISTED_POSITIONS = 3
MINUTE_FORMAT_THRESHOLD = 59.95  # the smallest number of seconds that rounds to 60.0
MIN_SCORED_FRACTION = 0.8  # of a clip's duration; below it, a real verdict states its coverage
MIN_DIGITS = 2
MAX_DIGITS = 8


@dataclass
class Summary:
    verdict: str  # "unjudged" if the result has none
    headline: str
    explanation: str
    score: str | None  # the overall score, with both thresholds
    lip_sync: str | None
    notes: list[str]


def summarize_result(result: Result) -> Summary:
    subjects = list_subjects(result)
    return Summary(
        result.verdict or "unjudged",
        _build_headline(result, subjects),
        " ".join(_build_explanation(result, subjects)),
        _describe_overall_score(result),
        _describe_overall_lip_sync(result),
        [format_sentence(note) for note in result.input_notes],
    )


def format_sentence(text: str) -> str:
    """Capitalize a clause and end it with a period."""
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def format_time(seconds: float, reference_seconds: float = 0.0) -> str:
    """Format `seconds` as M:SS or H:MM:SS if it or `reference_seconds` is at least a minute, and else in seconds."""
    if max(seconds, reference_seconds) < MINUTE_FORMAT_THRESHOLD:
        return f"{seconds:.1f} s"
    minutes, remainder = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}:{remainder:02d}"
    return f"{minutes // 60}:{minutes % 60:02d}:{remainder:02d}"


def format_span(start: float, end: float) -> str:
    if end < MINUTE_FORMAT_THRESHOLD:
        return f"{start:.1f}–{end:.1f} s"
    return f"{format_time(start, reference_seconds=end)}–{format_time(end)}"


def format_list(items: Iterable[str], conjunction: str = "and") -> str:
    names = list(items)
    if len(names) > MAX_LISTED_ITEMS + 1:
        names = [*names[:MAX_LISTED_ITEMS], f"{len(names) - MAX_LISTED_ITEMS} more"]
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def format_spans(segments: Iterable[Sequence[float]]) -> str:
    return format_list(format_span(start, end) for start, end in segments)


def format_score_and_thresholds(scored: Result | TrackScore) -> tuple[str, str]:
    """Format the score and the thresholds of `scored`, with enough digits to distinguish the score from each."""
    score = scored.score or 0.0
    thresholds = [value for value in (scored.real_threshold, scored.threshold) if value is not None and value != score]
    for digits in range(MIN_DIGITS, MAX_DIGITS + 1):
        if all(f"{score:.{digits}f}" != f"{threshold:.{digits}f}" for threshold in thresholds):
            break
    return f"{score:.{digits}f}", format_thresholds(scored.real_threshold, scored.threshold, digits=digits)


def format_thresholds(
    lower: float | None, upper: float | None, is_lip_sync: bool = False, digits: int = MIN_DIGITS
) -> str:
    lower_label = "matched" if is_lip_sync else "no signs"
    upper_label = "mismatched" if is_lip_sync else "signs"
    lower_text = "no lower threshold" if lower is None else f"{lower_label} below {lower:.{digits}f}"
    upper_text = "no upper threshold" if upper is None else f"{upper_label} from {upper:.{digits}f}"
    return f"{lower_text}, {upper_text}"


def has_usable_score(result: Result) -> bool:
    """Return False if there is no score, or if it comes only from windows that support no verdict."""
    subjects = list_subjects(result)
    return result.score is not None and (not subjects or any(subject.track for subject in subjects))


def _build_headline(result: Result, subjects: list[Subject]) -> str:
    if result.verdict != "fake" and result.credentials and result.credentials.generated:
        return "The file declares itself generated"
    if result.verdict == "uncertain" and any(map(_has_signs, subjects)):
        return "Cannot tell, but a part is suspicious"
    if result.verdict == "real" and bool(result.faces) != bool(result.voices):
        noun = "face" if result.faces else "voice"
        plural_suffix = "s" if len(result.tracks) > 1 else ""
        return f"{HEADLINES['real']} in the {noun}{plural_suffix}"
    return HEADLINES[result.verdict or result.status]


def _format_subjects(subjects: Iterable[Subject], conjunction: str = "and") -> str:
    return format_list((subject.noun_phrase for subject in subjects), conjunction)


def _describe_findings(result: Result, subjects: list[Subject]) -> Iterable[str]:
    """Yield the sentences that explain the verdict. They name every suspicious subject, the most suspicious first."""
    real_subjects = _format_subjects((subject for subject in subjects if subject.verdict == "real"), "or")
    if result.verdict is None:
        yield format_sentence(result.reason or "there is no result")
    elif result.verdict == "real":
        yield format_sentence(f"the model finds no signs in {real_subjects or 'the image'}")
        yield from _describe_coverage(result)
        yield "That does not prove that it is real."
    else:
        ranked = sort_by_suspicion(subjects)
        yield from _describe_fake_verdict(ranked) if result.verdict == "fake" else _describe_uncertainty(result, ranked)
        if real_subjects and any(subject.verdict == "fake" for subject in subjects):
            yield f"No signs were found in {real_subjects}."


def _describe_fake_verdict(ranked: list[Subject]) -> Iterable[str]:
    if not ranked:
        yield "The model finds signs of manipulation in the image."
    elif not any(map(_has_signs, ranked)):
        yield "The model finds signs of manipulation in the clip as a whole, though not in any one face or voice alone."
    yield from _describe_suspects(ranked)


def _describe_uncertainty(result: Result, ranked: list[Subject]) -> Iterable[str]:
    """Give the reason of the most suspicious subject and the clip's first reason, then list the other suspects."""
    # With one face or voice, or with a reason that applies to the whole file, no reason names a subject.
    named_keys = {(reason.face, reason.voice) for reason in result.reasons}
    suspects = [
        subject
        for subject in ranked
        if subject.verdict in ("fake", "uncertain") and (subject.face, subject.voice) in named_keys
    ]
    reasons = [result.reasons[0]]
    if suspects and (reasons[0].face, reasons[0].voice) != (None, None):
        top_key = (suspects[0].face, suspects[0].voice)
        top_reason = next(reason for reason in result.reasons if (reason.face, reason.voice) == top_key)
        # Another subject's score is covered by the list below, but its lip sync is not.
        reasons = [top_reason, *(reason for reason in reasons if reason.code in LIP_SYNC_CODES)]
        suspects = suspects[1:]
    for reason in reasons:
        yield format_sentence(result.format_reason(reason, format_person_name, format_span))
    yield from _describe_suspects(suspects)


def _has_signs(subject: Subject) -> bool:
    return subject.verdict == "fake" or bool(subject.flagged)


def _describe_suspects(ranked: list[Subject]) -> Iterable[str]:
    """Yield a sentence for the subjects with signs of manipulation, and one for the other uncertain subjects."""
    phrases = [
        f"{subject.noun_phrase} ({format_spans(subject.flagged or [subject.span])})"
        for subject in ranked
        if _has_signs(subject)
    ]
    if phrases:
        yield f"The model finds signs of manipulation in {format_list(phrases)}."
    uncertain_subjects = [subject for subject in ranked if subject.verdict == "uncertain" and not subject.flagged]
    if uncertain_subjects:
        yield f"Manipulation cannot be ruled out in {_format_subjects(uncertain_subjects, 'or')}."


def _describe_coverage(result: Result) -> Iterable[str]:
    """Yield a sentence for each stream or duration that a real verdict does not cover."""
    if result.voices and not result.faces:
        yield "No face was judged, so this says nothing about any picture."
    if result.faces and not result.voices:
        yield "No speech was judged, so this says nothing about any sound."
    scored_seconds = sum(window.end - window.start for window in result.windows)
    if result.duration and scored_seconds < MIN_SCORED_FRACTION * result.duration:
        yield f"Only {format_time(scored_seconds)} of {format_time(result.duration)} was judged."


def _build_explanation(result: Result, subjects: list[Subject]) -> list[str]:
    """Return the findings, then the warnings on lip sync, credentials and overload, without duplicates."""
    sentences = list(_describe_findings(result, subjects))
    credentials = result.credentials
    uncertainty_code = result.reasons[0].code if result.verdict == "uncertain" else None
    if _is_mismatched(result) and uncertainty_code is not ReasonCode.LIP_SYNC_MISMATCH:
        sentences.append(f"{LIP_SYNC_SENTENCES['mismatched']}{_format_at_times(result.mismatched)}. {DUB_HINT}")
    if credentials and credentials.generated:
        sentences.insert(len(sentences) if result.verdict == "fake" else 0, format_sentence(GENERATED_CLAUSE))
    if credentials and credentials.state == "tampered":
        sentences.append(format_sentence(TAMPERED_CLAUSE))
    if ReasonCode.OVERLOADED in result.reason_codes:
        sentences.append(format_sentence(format_reason(ReasonCode.OVERLOADED)))
    return list(dict.fromkeys(sentences))


def _describe_overall_score(result: Result) -> str | None:
    if result.score is None:
        return None
    if not has_usable_score(result):
        return "There is no score to rely on."
    score, thresholds = format_score_and_thresholds(result)
    text = f"Overall score {score} ({thresholds})."
    side = _find_overridden_side(result)
    return f"{text} That is {side}, but it does not decide, for the reason above." if side else text


def _find_overridden_side(scored: Result | TrackScore) -> str:
    """Return "high" or "low" if `scored` is uncertain although its score is beyond a threshold."""
    if scored.verdict != "uncertain" or scored.score is None:
        return ""
    if scored.threshold is not None and scored.score >= scored.threshold:
        return "high"
    if scored.real_threshold is not None and scored.score < scored.real_threshold:
        return "low"
    return ""


def _format_at_times(segments: list[list[float]]) -> str:
    return f" at {format_spans(segments)}" if segments else ""


def _is_mismatched(result: Result) -> bool:
    lip_syncs = [result.lip_sync, *(face.lip_sync for face in result.faces)]
    return bool(result.mismatched) or any(lip_sync and lip_sync.verdict == "mismatched" for lip_sync in lip_syncs)


def describe_lip_sync(lip_sync: LipSync) -> str:
    if lip_sync.score is None:
        return "Lip sync was not measured."
    if lip_sync.verdict == "unknown":
        return f"{LIP_SYNC_SENTENCES['unknown']}."
    details = f"mismatch score {lip_sync.score:.2f}"
    if lip_sync.offset and lip_sync.verdict == "matched":
        direction = "late" if lip_sync.offset > 0 else "early"
        details += f", sound {abs(lip_sync.offset) * 1000:.0f} ms {direction}"
    text = f"{LIP_SYNC_SENTENCES[lip_sync.verdict]} ({details})."
    return f"{text} {DUB_HINT}" if lip_sync.verdict == "mismatched" else text


def _describe_overall_lip_sync(result: Result) -> str | None:
    if result.lip_sync is None:
        supports_lip_sync = result.status == "ok" and "audio" in result.streams and len(result.streams) > 1
        return "Lip sync was not measured: it needs both a face and speech." if supports_lip_sync else None
    if result.lip_sync.verdict == "mismatched" or not _is_mismatched(result):
        return describe_lip_sync(result.lip_sync)
    people = format_list(
        format_person_name(face.index)
        for face in result.faces
        if face.lip_sync and face.lip_sync.verdict == "mismatched"
    )
    where = _format_at_times(result.mismatched) or f" for {people}"
    return f"{LIP_SYNC_SENTENCES['mismatched']}{where}, though not in the clip as a whole. {DUB_HINT}"


def describe_appearance(subject: Subject, subjects: Sequence[Subject]) -> str:
    """Return when `subject` appears, where it is among `subjects`, and whether it speaks."""
    phrases = [format_span(*subject.span), *_describe_positions(subject, subjects)]
    if subject.track and subject.track.speaking:
        phrases.append("speaking")
    return ", ".join(phrases)


def _describe_positions(subject: Subject, subjects: Sequence[Subject]) -> list[str]:
    """A position that does not hold for as long as the face is visible is given with its times."""
    segments = find_positions(subject, subjects)
    if len(segments) == 1 and segments[0].position:
        return [segments[0].position]
    phrases = [f"{position} at {format_span(start, end)}" for start, end, position in segments if position]
    return phrases if len(phrases) <= MAX_LISTED_POSITIONS else []


def describe_subject(subject: Subject) -> list[str]:
    """Return the sentences about the score, lip sync and skipped segments of `subject`."""
    track = subject.track
    lines = []
    if track:
        score, thresholds = format_score_and_thresholds(track)
        lines.append(f"Score {score} ({thresholds}).")
        if track.verdict == "uncertain":
            reason = format_reason(track.reasons[0], format_segment=format_span)
            side = _find_overridden_side(track)
            lines.append(format_sentence(f"that is {side}, but {reason}" if side else reason))
        if track.flagged:
            lines.append(f"Suspicious{_format_at_times(track.flagged)}.")
    if subject.lip_sync and subject.lip_sync.score is not None:
        lines.append(describe_lip_sync(subject.lip_sync))
    segments = [(segment.start, segment.end, segment.reason) for segment in subject.skipped_segments]
    return lines + describe_skipped_segments(segments)


def describe_skipped_segments(segments: Iterable[tuple[float, float, str]]) -> list[str]:
    """Return one sentence for each reason in `segments`, which holds a start, an end and a reason."""
    spans_by_reason: dict[str, list[list[float]]] = {}
    for start, end, reason in segments:
        spans_by_reason.setdefault(reason, []).append([start, end])
    return [f"Not judged{_format_at_times(spans)}: {reason}." for reason, spans in spans_by_reason.items()]


def describe_credentials(credentials: Credentials | None) -> str:
    if credentials is None:
        return NO_CREDENTIALS
    declared = f"{format_sentence(GENERATED_CLAUSE)} " if credentials.generated else ""
    return declared + CREDENTIAL_STATES[credentials.state]


def list_credential_fields(credentials: Credentials | None) -> dict[str, str]:
    """Return the claims in `credentials` by label. The values are untrusted text."""
    if credentials is None:
        return {}
    fields = {
        "Named signer": credentials.signer,
        "Named tool": credentials.tool,
        "Signed at": credentials.signed_at,
        "Actions": ", ".join(credentials.actions),
        "Declared sources": ", ".join(credentials.source_types),
        "Failed checks": ", ".join(credentials.problems),
    }
    return {name: value for name, value in fields.items() if value}


def describe_score_frequency(result: Result, real_scores: list[float], fake_scores: list[float]) -> str:
    """State which fractions of the validation scores, `real_scores` and `fake_scores`, are as extreme as `result`."""
    if not real_scores or not fake_scores:
        return "This model does not record its validation scores. The command avdetect calibrate adds them."
    score = round(result.score or 0.0, 4)
    is_high = score >= 0.5

    def format_fraction(scores: list[float]) -> str:
        extreme_count = sum(other >= score if is_high else other <= score for other in scores)
        if extreme_count in (0, len(scores)):
            return "all" if extreme_count else "none"
        percent = round(100 * extreme_count / len(scores))
        return f"about {min(max(percent, 1), 99)}%"

    side = "high or higher" if is_high else "low or lower"
    text = (
        f"The model gives an overall score this {side} to {format_fraction(real_scores)} of its real validation "
        f"clips, and to {format_fraction(fake_scores)} of the fake ones. On other footage it may do worse."
    )
    return f"{text} Here the overall score does not decide." if _find_overridden_side(result) else text


def format_caveat(detects: str) -> str:
    return f"Looks for {detects}. {CAVEAT}"


def format_named_scores(scores: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {'absent' if score is None else f'{score:.2f}'}" for name, score in scores.items())
