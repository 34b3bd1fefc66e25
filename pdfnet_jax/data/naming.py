"""Parsing of splits and roles (image or mask) from directory and file names.

Datasets come in many layouts (`train-images`, `GT-test`, `trainset/mask`, `TrainDataset/GTtrain`),
so a name is tokenized into words instead of being matched against a list of layouts.
"""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PathInfo:
    """The information in a path.

    Attributes:
        split: "train", "validation" or "test".
        role: "image", "mask" or "preview".
        other_words: The words that are not keywords. They distinguish the datasets of a source.
    """

    split: str | None = None
    role: str | None = None
    other_words: tuple[str, ...] = ()


@dataclass(frozen=True)
class NamingConvention:
    """A set of keywords for directory names, and of affixes for file names.

    Attributes:
        keywords: Has a named group for each split and role, and "filler" for ignored keywords.
        mask_affix: Matches a prefix or suffix of a mask's stem, such as `_mask`.
        image_affix: Matches a prefix or suffix of an image's stem, such as `_sat`.
    """

    keywords: re.Pattern
    mask_affix: re.Pattern
    image_affix: re.Pattern

    def parse_path(self, *parts: str) -> PathInfo:
        """Parse path components. Later keywords take precedence, but "preview" is final."""
        info = PathInfo()
        for word in (word for part in parts for word in _split_words(part)):
            if self.keywords.sub("", word):
                info = replace(info, other_words=(*info.other_words, word))
                continue
            for category in (match.lastgroup for match in self.keywords.finditer(word)):
                if category in ("train", "validation", "test"):
                    info = replace(info, split=category)
                elif category != "filler" and info.role != "preview":
                    info = replace(info, role=category)
        return info


def _split_words(name: str) -> list[str]:
    """Split at punctuation and at camel-case boundaries, and convert to lowercase."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z0-9])", " ", name).lower())


def _compile_keywords(**patterns: str) -> re.Pattern:
    return re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in patterns.items()))


def _compile_affix(pattern: str) -> re.Pattern:
    return re.compile(rf"(?i)(?:[-_. ](?:{pattern}))+$|^(?:{pattern})(?:[-_. ]|(?=\d))")


_TRAIN, _VALIDATION, _TEST = "train(?:ing)?", "val(?:id(?:ation)?)?", "test(?:ing)?"
_IMAGE, _MASK = "images?|imgs?", "gts?|labels?|lables?|masks?|annotations?|truth"
_FILLER = "ground|data|set|list"

BASIC_NAMING = NamingConvention(
    _compile_keywords(
        train=_TRAIN, validation=_VALIDATION, test=_TEST, image=_IMAGE, mask=_MASK, filler=_FILLER
    ),
    mask_affix=re.compile(r"(?i)[-_ ](?:mask|gt|label)$"),
    image_affix=re.compile("(?!)"),  # Never matches.
)

# Adds the layouts of VOC, LabelMe, CVAT, MMSegmentation, Cityscapes, Supervisely, nnU-Net
# and DIS5K.
EXPORT_NAMING = NamingConvention(
    _compile_keywords(
        train=f"{_TRAIN}|tr",
        validation=f"{_VALIDATION}|^vd$",
        test=rf"{_TEST}|^te\d$|te|ts",
        preview="visuali[sz]ations?|viz|previews?|overlays?|objects?|instances?|human|npy",
        image=f"{_IMAGE}|^im$|sat|rgb",
        mask=f"{_MASK}|annot|anns?|segmentations?|segs?|targets?",
        filler=f"{_FILLER}|dir|jpe?g|png|tiff?|class|machine|semantic|left|8bit|fine|json",
    ),
    mask_affix=_compile_affix(f"{_MASK}|annot|ann|seg|segmentation|target|gtFine|labelIds|L|json"),
    image_affix=_compile_affix(f"{_IMAGE}|sat|rgb|leftImg8bit|(?<=\\d_)0000"),
)
PREVIEW_AFFIX = re.compile(r"(?i)[-_. ](?:viz|color|instanceIds|labelTrainIds|overlay|preview)$")
