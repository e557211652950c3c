local token, reason, user_error = unpack(ARGV)
if token ~= '' and get('token') ~= token then return false end
if get('state') == 'running' then
  redis.call('HSET', meta, 'state', reason == '' and 'succeeded' or 'failed', 'error', reason,
    'user_error', user_error)
  announce('run')
end
return true
