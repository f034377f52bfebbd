"""The closed lists of English words that the local comparer relies on."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _spellings(text: str) -> dict[str, str]:
    """Maps each spelling in a group such as `km/kilometre` to the group's first."""
    canonical = {}
    for group in text.split():
        spellings = group.split("/")
        canonical.update(dict.fromkeys(spellings, spellings[0]))
    return canonical


NEGATIONS = _words("not no never none neither nor nobody nothing nowhere without")
ARTICLES = _words("a an the")
CONTRASTS = _words("but however although though while whereas because")
SYMMETRIC_LINKS = _words("and or with is are was were vs versus & ,")
"""Swapping the names on either side of one of these changes nothing."""

FUNCTION_WORDS = (
    ARTICLES
    | CONTRASTS
    | _words(
        """
    and or so if then than as that this these those there here it its he him his she her they them their we us
    our you your i me my s who whom whose what when where which why how is are was were be been being am do
    does did has have had having will would can could may might shall should must of in on at to for from by
    with about into onto through during between among within upon per via also just very such some any each
    both other one only well
    """
    )
)
FRAMING_WORDS = _words(
    """
    according based passage passages document documents context text source sources provided given says say
    said states stated mentions mentioned answer question known called named approximately around roughly
    """
)
"""These say where an answer comes from or lead up to it, and are no part of it."""

TITLES = _words("mr mrs ms dr sir dame president professor senator king queen pope saint st mount mt lord")
NAME_PARTICLES = _words("de da di du del della van von der den la le al el bin ibn")
ALIASES = {
    "United States of America": "United States",
    "USA": "United States",
    "US": "United States",
    "Great Britain": "United Kingdom",
    "Britain": "United Kingdom",
    "UK": "United Kingdom",
}
YES_OR_NO = _spellings("yes/yeah/yep/true/correct no/nope/false/incorrect")

MONTHS = _spellings(
    """
    january/jan february/feb march/mar april/apr may june/jun july/jul august/aug september/sep/sept
    october/oct november/nov december/dec
    """
)
UNITS = _spellings(
    """
    %/percent $/dollar/usd €/euro/eur £/pound/gbp/lb mm/millimetre/millimeter cm/centimetre/centimeter
    m/metre/meter km/kilometre/kilometer inch/inche ft/foot/feet mile/mi mg/milligram g/gram kg/kilogram/kilo
    ml/millilitre/milliliter l/litre/liter second/sec minute/min hour/hr day week month year/yr am pm bc/bce
    ad/ce celsius/c fahrenheit/f kb/kilobyte mb/megabyte gb/gigabyte tb/terabyte
    """
)
"""Without the plural's `s`."""
