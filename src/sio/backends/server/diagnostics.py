"""Turns what a server's replies show about the server itself into warnings, or into a reason to stop."""

from collections.abc import Sequence

from sio.backends import Reply
from sio.backends.server.truncation import PromptSize, truncated_questions
from sio.backends.server.usage import TokenUsage
from sio.support.errors import UserError

_MAX_PROMPT_SIZES = 10_000
"""Truncated prompts are looked for among so many replies, which keeps memory flat in a long job."""

# A server that has answered nothing is given up on after so many questions. Where each question takes many
# requests, so many requests over fewer questions are enough.
_MAX_REFUSED_QUESTIONS = 8
_MAX_REFUSED_REQUESTS = 150
_MIN_REFUSED_QUESTIONS = 3


class ServerReply(Reply):
    """A reply, and how the server treated its request. It holds no address or error, where a key might be."""

    question: str
    """The question's key."""
    top_logprobs: int = 0
    """How many tokens the server gave log-probs for at each step."""
    dropped_fields: Sequence[str] = ()
    """The sampling fields that the server would not take."""
    unwanted_thought: bool = False
    """Whether the model reasoned although thinking is off."""
    prompt_size: PromptSize | None = None
    usage: TokenUsage | None = None


class ServerDiagnostics:
    """Keeps count of what a job's replies show."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.answered = 0
        self.too_long = 0
        self.failed = 0
        self.unwanted_thoughts = 0
        self.with_probabilities = 0
        self.top_logprobs = 0
        self.dropped_fields: set[str] = set()
        self.prompt_sizes: list[PromptSize] = []

        # These are kept only until the first answer.
        self.expected_questions: set[str] = set()
        self._refused_questions: list[str] = []
        self._last_refusal: ServerReply | None = None

    def expect(self, question_key: str) -> None:
        """Notes that a question will be asked, so that a short job that is wholly refused stops too."""
        if not self.answered:
            self.expected_questions.add(question_key)

    def add(self, reply: ServerReply) -> None:
        self.dropped_fields.update(reply.dropped_fields)
        if reply.refusal is not None:
            if reply.refusal == "error":
                self.failed += 1
            elif reply.refusal == "context":
                self.too_long += 1
            if not self.answered:
                self._refused_questions.append(reply.question)
                self._last_refusal = reply
            return

        self.answered += 1
        if reply.unwanted_thought:
            self.unwanted_thoughts += 1
        if reply.probabilities:
            self.with_probabilities += 1
            self.top_logprobs = max(self.top_logprobs, reply.top_logprobs)
        if reply.prompt_size and len(self.prompt_sizes) < _MAX_PROMPT_SIZES:
            self.prompt_sizes.append(reply.prompt_size)

    def stop_if_all_refused(self, batch_is_done: bool) -> None:
        """Raises a `UserError` once it is clear that the server will answer nothing."""
        if self.answered or self._last_refusal is None:
            return
        requests = len(self._refused_questions)
        questions = len(set(self._refused_questions))
        enough = _MIN_REFUSED_QUESTIONS if requests >= _MAX_REFUSED_REQUESTS else _MAX_REFUSED_QUESTIONS
        job_is_done = batch_is_done and questions == len(self.expected_questions)
        if questions < enough and not job_is_done:
            return
        if self._last_refusal.refusal == "error":
            advice = "It answers other prompts, so see the errors that it gave for these, above."
        elif self._last_refusal.refusal == "context":
            advice = (
                "The prompts are longer than its context: raise that, or lower --shots or --max-new-tokens."
            )
        else:
            advice = "Its content filter may object to the instruction or to a demonstration."
        raise UserError(f"{self.address} refused all of the first {requests} requests. {advice}")

    def warnings(self) -> list[str]:
        warnings = []
        if self.with_probabilities:
            warnings.append(self._about_probabilities())
        if self.too_long:
            warnings.append(
                f"{self.too_long} requests did not fit the server's context. Raise that and run again with "
                "--reuse, or lower --shots."
            )
        if self.failed:
            warnings.append(
                f"The server kept failing on {self.failed} requests while it answered others, so they are "
                "left out. Run again with --reuse to send only those."
            )
        truncated = truncated_questions(self.prompt_sizes)
        if truncated:
            warnings.append(
                "By its own count of tokens, the server dropped part of the prompt on "
                f"{len(truncated)} questions, so their variants differ in more than order. "
                "Raise its context length and run again with --overwrite, or lower --shots."
            )
        if self.unwanted_thoughts:
            warnings.append(
                f"The model thought in {self.unwanted_thoughts} responses, though thinking is off. Thoughts "
                "count towards --max-new-tokens, so raise that if replies were cut off."
            )
        if self.dropped_fields:
            warnings.append(self._about_dropped_fields())
        return warnings

    def _about_dropped_fields(self) -> str:
        warning = f"The server refused {', '.join(sorted(self.dropped_fields))}, so its own defaults applied."
        if "temperature" in self.dropped_fields:
            warning += (
                " The replies were not drawn at the temperature that was asked for, and answers may differ "
                "by sampling alone."
            )
        return warning

    def _about_probabilities(self) -> str:
        warning = (
            f"Label probabilities are from the server's top {self.top_logprobs} tokens. "
            "A label that is not among them counts as 0."
        )
        unclear = self.answered - self.with_probabilities
        if unclear:
            warning += f" In {unclear} of {self.answered} replies those tokens do not tell the labels apart."
        return warning
