from django.urls import path
from rest_framework.routers import SimpleRouter

from portal.api import audit, imports, people, tokens

router = SimpleRouter()
router.register("teams", people.TeamViewSet)
router.register("users", people.UserViewSet)
router.register("tokens", tokens.TokenViewSet)
router.register("audit", audit.AuditViewSet)

urlpatterns = [
    *router.urls,
    path("teams/<str:name>/members/<str:username>/", people.MemberView.as_view()),
    path("imports/", imports.ImportView.as_view()),
    path("me/", people.MeView.as_view()),
]
