"""Tells the user of a job's incidents and its end. See docs/alerts.md.

`policy` decides, `messages` words, `delivery` sends to `receivers`. `announcer` runs them inside a job, and
`log_alerter` from outside. Apprise and Requests are imported only once there is a receiver.
"""
