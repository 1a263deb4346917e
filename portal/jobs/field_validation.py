"""Check each field of a submission by itself. `submission` checks them together."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from rest_framework.serializers import ValidationError

from portal.core.validation import StrictSerializer, refuse_unknown
from portal.jobs.declaration import RestField
from portal.jobs.fields import FIELDS


class SubmissionSerializer(StrictSerializer):
    def get_fields(self) -> dict[str, RestField]:
        for name, declared in FIELDS.items():
            setattr(self, f"validate_{name}", declared.type.clean)
        return {name: declared.rest_field() for name, declared in FIELDS.items()}


def validated(data: object) -> dict[str, Any]:
    """Raises ValidationError."""
    if data is None:
        raise ValidationError({"non_field_errors": ["No data provided"]}, code="null")
    given = frozenset(data if isinstance(data, Mapping) else ())
    refuse_unknown(given, FIELDS)
    return dict(_serializer_of(given).run_validation(data))


@lru_cache(maxsize=256)
def _serializer_of(names: frozenset[str]) -> SubmissionSerializer:
    """It keeps no state. Passing over the absent fields takes as long as checking the others."""
    serializer = SubmissionSerializer()
    for absent in FIELDS.keys() - names:
        del serializer.fields[absent]
    return serializer
