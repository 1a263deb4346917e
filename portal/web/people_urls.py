from django.contrib.auth import views as auth
from django.urls import path, reverse_lazy

from portal.web import account, people

urlpatterns = [
    path("people/", people.people, name="people"),
    path("people/add-team/", people.edit_team, name="team-add"),
    path("people/add-user/", people.edit_user, name="user-add"),
    path("people/teams/<name>/", people.edit_team, name="team-edit"),
    path("people/users/<username>/", people.edit_user, name="user-edit"),
    path("people/users/<username>/invite/", people.invite, name="user-invite"),
    path("account/", account.account, name="account"),
    path("account/password/", account.password, name="password"),
    path("account/tokens/<int:pk>/revoke/", account.revoke_token, name="token-revoke"),
    path("sign-in/", auth.LoginView.as_view(template_name="account/sign_in.html"), name="sign-in"),
    path("sign-in/<int:pk>/<token>/", account.sign_in_by_link, name="sign-in-link"),
    path("sign-out/", auth.LogoutView.as_view(), name="sign-out"),
    path(
        "welcome/<uidb64>/<token>/",
        auth.PasswordResetConfirmView.as_view(
            template_name="account/password.html",
            post_reset_login=True,
            success_url=reverse_lazy("dashboard"),
        ),
        name="invitation",
    ),
]
