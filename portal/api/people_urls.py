from django.urls import path
from rest_framework.routers import SimpleRouter

from portal.api import people

router = SimpleRouter()
router.register("teams", people.TeamViewSet)
router.register("users", people.UserViewSet)
router.register("tokens", people.TokenViewSet)

urlpatterns = [*router.urls, path("me/", people.MeView.as_view())]
