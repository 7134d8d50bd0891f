# Record episodes with `etude collect`: set env.id, and out.
kind: embodied
env:
  id: null
