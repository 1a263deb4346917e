"""What an admin can change comes from the environment: see docs/reference/settings.md."""

import os
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import django_stubs_ext

from portal.core import environment

django_stubs_ext.monkeypatch()  # lets Django's classes take type parameters

DATA_DIR = environment.data_dir()
REDIS_URL = environment.url("REDIS_URL", "redis", "rediss")
PUBLIC_URL = environment.url("GPUYARD_PUBLIC_URL", "http", "https")
TOOLS_URL = environment.tools_url()
CA_FILE = os.getenv("GPUYARD_CA_FILE", "")
MAX_TIME_LIMIT_S = int(environment.number("GPUYARD_MAX_TIME_LIMIT_S", 0, 0, 1e9)) or None
STOP_GRACE_S = environment.number("GPUYARD_STOP_GRACE_S", 10, 0, 3600)
KILL_DEADLINE_S = environment.number("GPUYARD_KILL_DEADLINE_S", 120, 1, 86400)
LOG_CAP_BYTES = int(environment.number("GPUYARD_LOG_CAP_MIB", 64, 1, 65536)) << 20
HALF_LIFE_S = environment.number("GPUYARD_HALF_LIFE_DAYS", 7, 0.001, 365) * 86400
MIN_RUN_S = environment.number("GPUYARD_MIN_RUN_S", 300, 0, 86400)
RESTART_COST_S = environment.number("GPUYARD_RESTART_COST_S", 30, 0, 86400)
SHORT_JOB_S = environment.number("GPUYARD_SHORT_JOB_S", 900, 0, 86400)
MAX_WARNING_S = environment.number("GPUYARD_MAX_WARNING_S", 300, 0, 86400)
MAX_SWEEP_TASKS = int(environment.number("GPUYARD_MAX_SWEEP_TASKS", 20_000, 1, 200_000))
SHARDS_PER_GPU = int(environment.number("GPUYARD_SHARDS_PER_GPU", 8, 1, 1000))
MAX_QUEUED_JOBS = int(environment.number("GPUYARD_MAX_QUEUED_JOBS", 20_000, 1, 10_000_000))
MAX_SNAPSHOT_BYTES = int(environment.number("GPUYARD_MAX_SNAPSHOT_MIB", 256, 1, 4096)) << 20
MAX_OUTPUTS_BYTES = int(environment.number("GPUYARD_MAX_OUTPUTS_MIB", 1024, 1, 65536)) << 20
WEBHOOK_HOSTS = environment.words("GPUYARD_WEBHOOK_HOSTS")
DEFAULT_FROM_EMAIL = os.getenv("GPUYARD_EMAIL_FROM") or "gpuyard@localhost"
EMAIL_HOST, EMAIL_PORT, EMAIL_HOST_USER, EMAIL_HOST_PASSWORD, EMAIL_USE_TLS, EMAIL_USE_SSL = (
    environment.smtp()
)
EMAIL_TIMEOUT = 15
OIDC = environment.oidc()
LDAP = environment.ldap()
MAX_BODY_BYTES = DATA_UPLOAD_MAX_MEMORY_SIZE = 4 << 20

SECRET_KEY = environment.secret_key(DATA_DIR)
ENCRYPTION_KEYS = environment.encryption_keys()
DEBUG = False
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]"]
if PUBLIC_URL:
    ALLOWED_HOSTS.append(urlsplit(PUBLIC_URL).hostname or "")
    CSRF_TRUSTED_ORIGINS = [PUBLIC_URL]
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = PUBLIC_URL.startswith("https:")
# Not on localhost, where it would reach every other program's port.
_IS_ON_TLS = SESSION_COOKIE_SECURE and urlsplit(PUBLIC_URL).hostname != "localhost"
SECURE_HSTS_SECONDS = 365 * 86400 if _IS_ON_TLS else 0
SECURE_HSTS_INCLUDE_SUBDOMAINS = not TOOLS_URL.startswith("http:")
SILENCED_SYSTEM_CHECKS = [
    "security.W008",  # the TLS proxy redirects; health checks and the local agent use plain HTTP
    "security.W021",  # only a domain's owner may offer it to browsers' preload lists
]
SESSION_COOKIE_NAME = "gpuyard_session"
CSRF_COOKIE_NAME = "gpuyard_csrf"

# What runs jobs, by the name in Node.backend. Each one's package is an app.
BACKENDS = {
    "agent": "portal.backends.agent.backend.AgentBackend",
    "slurm": "portal.backends.slurm.backend.SlurmBackend",
}
INSTALLED_APPS = [
    "portal.server",
    "portal.web",
    "portal.interactive",
    "portal.scheduling.whatif",
    "portal.plans",
    "portal.scheduling.forecast",
    "portal.scheduling",
    *(path.rsplit(".", 2)[0] for path in BACKENDS.values()),
    "portal.monitoring.health",
    "portal.monitoring.accounting",
    "portal.notifications",
    "portal.monitoring.curves",
    "portal.monitoring.speeds",
    "portal.monitoring.telemetry",
    "portal.scheduling.bookings",
    "portal.jobs",
    "portal.jobs.sbatch",
    "portal.jobs.secrets",
    "portal.cluster",
    "portal.people",
    "portal.core.audit",
    "allauth",
    "allauth.account",
    "allauth.socialaccount",
    "allauth.socialaccount.providers.openid_connect",
    "django.contrib.admin.apps.SimpleAdminConfig",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "rest_framework",
    "drf_spectacular",
    "drf_spectacular_sidecar",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "portal.serving.content_policy.middleware",
    "portal.serving.request_limits.refuse_nul",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "portal.web.forms.expired_session.SignInRequired",
    "portal.core.audit.actors.middleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "allauth.account.middleware.AccountMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "portal.web.errors.explain_wrong_method",
    "portal.web.forms.expired_session.middleware",
    "portal.web.forms.duplicates.Middleware",
]
CSRF_FAILURE_VIEW = "portal.web.errors.csrf_failed"
FORM_RENDERER = "portal.web.forms.expired_session.Renderer"
ROOT_URLCONF = "portal.urls"

DATABASES = {"default": environment.database(DATA_DIR)}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "UTC"
USE_I18N = False

AUTH_USER_MODEL = "accounts.User"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator"}
    for name in ("MinimumLength", "CommonPassword", "UserAttributeSimilarity")
]
LOGIN_URL = LOGOUT_REDIRECT_URL = "sign-in"
LOGIN_REDIRECT_URL = "dashboard"
# allauth only speaks the protocol. Who gets which account is decided in portal.people.directory.
SOCIALACCOUNT_ADAPTER = "portal.web.account.oidc.Adapter"
SOCIALACCOUNT_REQUESTS_TIMEOUT = 10

# A wheel holds the templates and static files inside this package; a checkout, beside it.
_PACKAGE = Path(__file__).parent
_ASSETS = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_ASSETS / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "builtins": [
                "portal.web.templatetags.gpuyard",
                "portal.web.forms.signature",
                "django.templatetags.static",
            ],
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "portal.web.banners.banners",
            ],
        },
    }
]
STATIC_URL = "/static/"
STATICFILES_DIRS = [_ASSETS / "static"]
WHITENOISE_USE_FINDERS = True  # so that there is no collectstatic step
warnings.filterwarnings("ignore", "StreamingHttpResponse must consume synchronous", Warning)

CACHES: dict[str, dict[str, Any]] = {
    "default": {
        "BACKEND": "django.core.cache.backends.locmem.LocMemCache",
        "OPTIONS": {"MAX_ENTRIES": 1_000_000},
    }
}
if REDIS_URL:
    CACHES["default"] = {
        "BACKEND": "django_redis.cache.RedisCache",
        "LOCATION": REDIS_URL,
        "KEY_PREFIX": "gpuyard",
        "KEY_FUNCTION": "portal.core.cache.make_key",
        # Values are pickled, and Redis outlives an upgrade. Raise this when a release moves or
        # changes a class that is cached.
        "VERSION": 2,
        # While Redis is down, the cache is simply empty.
        "OPTIONS": {"IGNORE_EXCEPTIONS": True, "SOCKET_CONNECT_TIMEOUT": 1, "SOCKET_TIMEOUT": 2},
    }
    # Pub/sub, because the core layer drops messages silently. It spans Redis's numbered
    # databases, so the prefix keeps two portals on one server apart.
    CHANNEL_LAYERS = {
        "default": {
            "BACKEND": "channels_redis.pubsub.RedisPubSubChannelLayer",
            "CONFIG": {
                "hosts": [{"address": REDIS_URL, "socket_connect_timeout": 1}],
                "prefix": f"gpuyard{urlsplit(REDIS_URL).path}",
            },
        }
    }

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": [
        "portal.api.authentication.BearerAuthentication",
        "rest_framework.authentication.SessionAuthentication",
    ],
    "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.IsAuthenticated"],
    "DEFAULT_PARSER_CLASSES": ["portal.api.conventions.Parser"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "portal.api.conventions.Negotiation",
    "DEFAULT_PAGINATION_CLASS": "portal.api.conventions.Pagination",
    "DEFAULT_FILTER_BACKENDS": ["portal.api.conventions.Filters"],
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
    "EXCEPTION_HANDLER": "portal.api.refusals.explain_refusal",
    "TEST_REQUEST_DEFAULT_FORMAT": "json",
}
SPECTACULAR_SETTINGS = {
    "TITLE": "gpuyard",
    "VERSION": "1",
    "SERVE_PERMISSIONS": ["rest_framework.permissions.IsAuthenticated"],
    "SERVE_INCLUDE_SCHEMA": False,
    # The page draws only the routes in view, so the browser's own search cannot find the rest.
    "SWAGGER_UI_SETTINGS": {"deepLinking": True, "filter": True},
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "ENUM_NAME_OVERRIDES": {"EventEnum": "portal.notifications.models.Event"},
    "SWAGGER_UI_DIST": "SIDECAR",
    "SWAGGER_UI_FAVICON_HREF": "SIDECAR",
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "plain": {
            "class": "portal.core.safe_output.LogFormatter",
            "format": "%(asctime)s %(levelname)s %(name)s: %(message)s",
        }
    },
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["console"], "level": "WARNING"},
    # A refused request is not logged: its path may hold a sign-in link.
    "loggers": {
        "django": {"handlers": [], "level": "WARNING"},
        "django.request": {"level": "ERROR"},
        "django.security.csrf": {"level": "ERROR"},
    },
}
