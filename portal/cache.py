"""The cache holds only what can be lost, so without Redis it is simply empty."""

from collections.abc import Callable
from typing import Any

from django.core.cache.backends.redis import RedisCache
from redis import RedisError


def _forgiving(method: Callable[..., Any], fallback: Callable[[], object]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except RedisError:
            return fallback()

    return call


class ForgivingRedisCache(RedisCache):
    add = _forgiving(RedisCache.add, lambda: True)
    delete = _forgiving(RedisCache.delete, bool)
    get = _forgiving(RedisCache.get, lambda: None)
    get_many = _forgiving(RedisCache.get_many, dict)
    set = _forgiving(RedisCache.set, lambda: None)
