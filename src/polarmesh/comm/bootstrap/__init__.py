"""How the ranks find each other and choose a back end, before they have one."""
